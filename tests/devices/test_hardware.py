"""The dtype, the kernel and the recipe that each kind of device gets. No weight and no device is real."""

import re
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig

import diffattn
from diffattn.conversion.collapsing.calibration import default_tokens
from diffattn.core import compat
from diffattn.devices import packed_attention
from diffattn.devices.hardware import Hardware
from diffattn.finetuning import pace, training
from diffattn.finetuning.memory import estimate_memory
from diffattn.planning import defaults, retrofit
from diffattn.weights import inference
from diffattn.weights.computed import Computed
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.tensors import ComputedTensor
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import last_step, log, update_distance, weights, whole_recipe

CARDS = {"T4": (15.6e9, (7, 5)), "A10": (23.7e9, (8, 6)), "H100": (85e9, (9, 0)), "MPS": (22.9e9, None)}
SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers vocab_size".split()
SHAPES = {
    "1B": (2048, 8192, 32, 8, 16, 128256),
    "8B": (4096, 14336, 32, 8, 32, 128256),
    "13B": (5120, 13824, 40, 40, 40, 32000),
}
WEIGHT = torch.tensor(0.02, dtype=torch.bfloat16)


@contextmanager
def posing_as(card):
    """PyTorch answers as it would with this card."""
    memory, capability = CARDS[card]
    answers = {
        "accelerator.is_available": True,
        "accelerator.current_accelerator": torch.device("cuda" if capability else "mps"),
        "cuda.device_count": 1,
        "cuda.get_device_properties": SimpleNamespace(name=card, total_memory=int(memory)),
        "cuda.get_device_capability": capability,
        "cuda.is_bf16_supported": bool(capability) and capability >= (8, 0),
        "mps.recommended_max_memory": int(memory),
        "backends.mps.is_macos_or_newer": True,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(f"torch.{name}", mock.Mock(return_value=answer))
        yield Hardware.detect()


@pytest.fixture
def shaped(zoo):
    def build(shape, family="diffattn_llama"):
        config = AutoConfig.for_model(family, **dict(zip(SIZES, SHAPES[shape], strict=True)), dtype="bfloat16")
        state = build_skeleton(config).state_dict()
        tensors = {name: ComputedTensor.holding(WEIGHT.expand(t.shape)) for name, t in state.items()}
        base = open_model(zoo.smallest())
        return Computed(base.location, config.to_dict(), config, base=base, compute=lambda _: tensors)

    return build


@pytest.mark.parametrize(
    ("card", "precision", "with_flash_attn", "in_4_bits"),
    [
        ("T4", "fp16", "packed_sdpa", ["8B", "13B"]),
        ("A10", "bf16", "flash_attention_2", ["8B", "13B"]),
        ("H100", "bf16", "flash_attention_2", []),
        ("MPS", "bf16", "packed_sdpa", []),
    ],
)
@pytest.mark.slow
def test_the_defaults_of_each_device(shaped, monkeypatch, card, precision, with_flash_attn, in_4_bits):
    models = {shape: shaped(shape) for shape in SHAPES}
    with posing_as(card) as hardware:
        assert inference.scoring_dtype([models["1B"]]) == Recipe(precision=precision).dtype
        assert inference.scoring_backend(models["1B"]) == "packed_sdpa"
    recipe = whole_recipe(Recipe(), models["1B"], hardware, generated=False)
    assert (recipe.precision, recipe.attn_implementation, recipe.seq_len) == (precision, "packed_sdpa", 2048)
    assert recipe.gradient_checkpointing and "CPU" not in hardware.name
    monkeypatch.setattr(defaults, "is_bitsandbytes_available", lambda: True)
    assert [shape for shape in SHAPES if defaults.needs_4_bits(Recipe(), models[shape], hardware)] == in_4_bits
    monkeypatch.setattr(pace, "is_flash_attn_2_available", lambda: True)
    assert whole_recipe(Recipe(), models["1B"], hardware, generated=True).attn_implementation == with_flash_attn


@pytest.mark.parametrize(
    ("card", "shape", "ranks", "at_once", "recomputes"),
    [
        ("H100", "1B", 1, 8, False),
        ("H100", "1B", 4, 2, False),
        ("H100", "8B", 1, 1, False),
        ("A10", "1B", 1, 2, False),
        ("A10", "8B", 1, 1, True),
    ],
)
def test_the_micro_batch_and_checkpointing_go_by_the_memory(shaped, card, shape, ranks, at_once, recomputes):
    with posing_as(card) as hardware:
        model, hardware = shaped(shape), replace(hardware, ranks=ranks)
    recipe = whole_recipe(Recipe(batch_size=8), model, hardware, generated=False)
    chosen = pace.quickest(recipe, model, hardware, pace.FOR_SPEED)
    assert (chosen.micro_batch_size, chosen.gradient_checkpointing) == (at_once, recomputes)
    assert pace.quickest(recipe, model, hardware, free=()) == recipe


def test_the_hubs_flash_kernel_is_taken_where_it_is_to_be_had(shaped, monkeypatch):
    def backend(fetch):
        compat.hub_flash_attention.cache_clear()
        with posing_as("H100") as hardware, mock.patch("torch.cuda.is_available", return_value=True):
            monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", fetch)
            found = whole_recipe(Recipe(), model, hardware, generated=True).attn_implementation
        compat.hub_flash_attention.cache_clear()
        return found

    model = shaped("1B")
    monkeypatch.setattr(compat, "is_kernels_available", lambda: True)
    assert backend(mock.Mock()) == "kernels-community/flash-attn2"
    assert backend(mock.Mock(side_effect=OSError("offline"))) == "packed_sdpa"
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert backend(mock.Mock()) == "packed_sdpa"


def test_apple_silicon_keeps_the_attention_scores_and_collapses_as_a_cpu(shaped):
    model = shaped("1B")
    with posing_as("MPS") as apple:
        recipe = replace(whole_recipe(Recipe(), model, apple, generated=False), gradient_checkpointing=False)
        assert default_tokens() == 8192
    with_scores, without = (estimate_memory(model, recipe, own).peak for own in (apple, replace(apple, type="cuda")))
    assert with_scores - without > 30e9


@pytest.mark.parametrize(
    ("family", "dtype", "precision"),
    [
        ("gpt_neox", "float16", "fp16"),
        ("diffattn_gpt_neox", "float16", "fp16"),
        ("gpt_neox", "bfloat16", "bf16"),
        ("llama", "float16", "bf16"),
    ],
)
def test_pythia_and_its_retrofit_keep_to_fp16(family, dtype, precision):
    with posing_as("H100") as hardware:
        assert hardware.precision(AutoConfig.for_model(family, dtype=dtype)) == precision


def test_a_family_that_overflows_fp16_gets_fp32_on_a_t4(zoo, shaped):
    model = shaped("1B", "diffattn_gemma3_text")
    with posing_as("T4") as hardware:
        assert inference.scoring_dtype([model]) == torch.float32
    assert whole_recipe(Recipe(), model, hardware, generated=True).precision == "fp32"


@pytest.mark.parametrize(
    ("card", "dtype", "grouped"),
    [
        ("T4", torch.float16, False),
        ("A10", torch.float32, False),
        ("A10", torch.bfloat16, True),
        ("H100", torch.float16, True),
    ],
)
def test_heads_are_grouped_only_where_a_fused_kernel_takes_them(zoo, monkeypatch, card, dtype, grouped):
    attention, seen = tiny.load(zoo.converted("llama", "shared")).model.layers[0].self_attn, []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CARDS[card][1])

    def kernel(q, k, v, *args, **options):
        seen.append(k.shape[1])
        return q

    monkeypatch.setattr(packed_attention, "scaled_dot_product_attention", kernel)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    with FakeTensorMode():
        q, k = (torch.empty(1, heads, 32, 16, dtype=dtype) for heads in (18, 3))
        monkeypatch.setattr(type(q), "is_cuda", True, raising=False)  # a build for CPUs cannot fake the device itself
        packed_attention._causal(q, k, k, None, {})
        attention._call_backend(q, k, k, None, {})
    assert seen == [3 if grouped else 18] * 2


@pytest.mark.slow
def test_the_estimate_follows_the_settings_and_the_sharding(shaped):
    model, one = shaped("8B"), Hardware("cuda", "H100", int(85e9), True)

    def peak(hardware=one, **settings):
        return estimate_memory(model, whole_recipe(Recipe(**settings), model, hardware, generated=True), hardware).peak

    assert peak(load_in_4bit=True) < 0.6 * peak() < 2 * 8.7e9 < peak() < peak(seq_len=8192) < peak(trains="full")
    assert peak() < peak(gradient_checkpointing=False) < peak(gradient_checkpointing=False, attn_implementation="eager")
    ddp, zero2, fsdp = (
        replace(one, ranks=8, sharding=s, stage=n) for s, n in ((None, 0), ("DeepSpeed", 2), ("FSDP", 3))
    )
    full = {"trains": "full", "batch_size": 16}
    assert peak(fsdp, **full) < peak(zero2, **full) < peak(fsdp, **full, sync_each_batch=False) < peak(ddp, **full)


@pytest.mark.sweep
def test_a_dry_run_gives_the_estimate_and_warns_if_it_is_too_much(zoo, out, monkeypatch):
    arguments = ["finetune", zoo.converted(), out, "--dry-run", "--max-steps", 1]
    assert "estimated peak memory" in (printed := cli(*arguments)) and "unlikely to fit" not in printed
    monkeypatch.setattr(Hardware, "detect", lambda: Hardware("cuda", "Small card", 10**8, True))
    assert "unlikely to fit" in cli(*arguments)
    assert diffattn.finetune(zoo.converted(), out, dry_run=True, max_steps=1).estimated_memory > 10**8


@pytest.mark.slow
@pytest.mark.sweep
def test_retrofit_takes_qlora_when_lora_would_not_fit(tmp_path, out, monkeypatch):
    pytest.importorskip("bitsandbytes")
    source = tiny.save(
        tiny.random_model("llama", hidden_size=64, num_attention_heads=4, num_key_value_heads=2), tmp_path / "in"
    )
    small = Hardware("cuda", "Small card", 10**8, True)
    monkeypatch.setattr(retrofit, "Hardware", SimpleNamespace(detect=lambda: small))
    diffattn.retrofit(source, out, max_steps=1, seq_len=200, tasks="perplexity", samples=1, lengths=[64])
    assert last_step(out / "model")["recipe"]["load_in_4bit"]


@pytest.fixture
def in_fp16(zoo, tmp_path, monkeypatch):
    """Accelerate scales the loss only on a GPU, so this gives the CPU its scaler."""
    rows = [{"prompt": f"{n}?", "completion": f"{n + 1}!"} for n in range(20)]
    build = training._build_trainer
    monkeypatch.setattr("diffattn.planning.tuning.check_can_run", lambda *args: None)

    def run(name, precision, scale=None, steps=6):
        def scaling(*args):
            trainer = build(*args)
            if scale:
                trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu", scale)
            return trainer

        monkeypatch.setattr(training, "_build_trainer", scaling)
        short = {"max_steps": steps, "seq_len": 32, "log_every": 1, "held_out_examples": 0}
        return diffattn.finetune(zoo.perturbed(), tmp_path / name, data=rows, precision=precision, **short).output

    return run


@pytest.mark.slow
def test_fp16_with_loss_scaling_follows_fp32_and_survives_an_overflow(zoo, in_fp16):
    assert update_distance(in_fp16("fp16", "fp16", 1024.0), in_fp16("fp32", "fp32"), zoo.perturbed()) < 0.2
    tuned = in_fp16("overflowing", "fp16", 2.0**22, steps=12)
    skipped = ["grad_norm" not in entry for entry in log(tuned) if "loss" in entry]
    assert skipped[0] and not skipped[-1] and all(tensor.isfinite().all() for tensor in weights(tuned).values())
    assert not re.search("NaN|Infinity", (tuned / "training_log.jsonl").read_text())
    with pytest.raises(diffattn.TrainingError, match="precision=fp32"):
        in_fp16("hopeless", "fp16", 2.0**60)


def test_fp16_on_a_cpu_is_refused(zoo, out):
    assert "needs a GPU" in cli_error("finetune", zoo.converted(), out, "--set", "precision=fp16")


def test_scoring_says_when_it_offloads_or_cannot(zoo, tmp_path, caplog, monkeypatch):
    model, tight = open_model(zoo.converted()), {"device_map": "auto", "max_memory": {"cpu": 600_000}}
    inference.load_for_scoring(model, torch.float32)
    assert "offloaded" not in caplog.text
    inference.load_for_scoring(model, torch.float32, offload_folder=tmp_path, **tight)
    assert "parts are offloaded" in caplog.text
    pytest.importorskip("bitsandbytes")
    with pytest.raises(diffattn.SettingsError, match="even in 4 bits"):
        inference.load_for_scoring(
            model,
            torch.float32,
            four_bit=True,
            device_map={"model": "meta", "lm_head": "cpu", "model.layers.0": "disk"},
            offload_folder=tmp_path,
        )
