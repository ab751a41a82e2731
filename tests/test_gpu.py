"""What only a GPU can show. `make gpu-check` runs these, and `make test-sweeps` rehearses them on the CPU."""

import sys
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CompileConfig, DynamicCache
from transformers.utils import is_bitsandbytes_available

import diffattn
from diffattn.devices import packed_attention
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.modeling_diff.diff_mix import VARIANTS
from tests.support import tiny
from tests.support.processes import cli, run
from tests.support.runs import changed, last_step, log, short_of_memory, update_distance
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import BF16, EXACT, assert_differs, assert_same

pytestmark = pytest.mark.gpu

LLAMA_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
GREEDY = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}


@pytest.fixture(scope="module")
def wide(device, tmp_path_factory):
    """The folder of a variant, or of the source. On a GPU its attention has a real shape, and so real kernels."""
    root = tmp_path_factory.mktemp("wide")
    shape = LLAMA_8B if device.type == "cuda" else {}
    source = tiny.save(tiny.random_model("llama", num_hidden_layers=2, **shape).bfloat16(), root / "source")
    return cache(
        lambda name: diffattn.convert(source, root / name, variant=name, verify=False).output if name else source
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_conversion_starts_exact_in_bf16(wide, device, variant):
    source, model = (load(wide(name), dtype=torch.bfloat16).to(device) for name in (None, variant))
    ids = token_ids(2, 200).to(device)
    assert_same(logits(model, ids), logits(source, ids), EXACT)
    assert torch.equal(model.generate(ids, **GREEDY), source.generate(ids, **GREEDY))
    padded = {"attention_mask": (torch.arange(200) >= torch.tensor([[0], [9]])).long().to(device), **GREEDY}
    assert torch.equal(model.generate(ids, **padded), source.generate(ids, **padded))
    model.model.layers[0].self_attn.twin.q_proj.weight.data.neg_()
    if variant == "grouped":  # whose noise heads count for nothing at first
        model.model.layers[0].self_attn.diff_mix.g.data.fill_(1)
    assert_differs(logits(model, ids), logits(source, ids))


@pytest.mark.parametrize("variant", VARIANTS)
def test_sdpa_with_only_its_flash_kernel(zoo, device, variant):
    """With the other kernels off, a call that flash cannot take is an error and no slow path."""
    folder, ids = zoo.perturbed("llama", variant), token_ids().to(device)
    model, reference = load(folder, "sdpa", torch.bfloat16).to(device), load(folder, "eager").to(device)
    kept = DynamicCache()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        found = torch.cat([logits(model, piece, past_key_values=kept) for piece in ids.split([12, 1, 1], 1)], 1)
        model(ids, labels=ids).loss.backward()
    reference(ids, labels=ids).loss.backward()
    assert_same(found, logits(reference, ids), BF16)
    assert_same(*(m.model.layers[0].self_attn.twin.q_proj.weight.grad for m in (model, reference)), 2 * BF16)
    assert_differs(found, logits(load(zoo.source("llama"))), 2 * BF16)


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_compiled_decoding_with_a_static_cache(zoo, device, variant):
    torch.compiler.reset()
    model, ids = load(zoo.perturbed("llama", variant)).to(device), token_ids().to(device)
    options = CompileConfig(fullgraph=True, **({} if device.type == "cuda" else {"backend": "eager", "mode": None}))
    options._compile_all_devices = True
    found = model.generate(ids, cache_implementation="static", compile_config=options, **GREEDY)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(found, model.generate(ids, **GREEDY))
    assert not torch.equal(found, load(zoo.source("llama")).to(device).generate(ids, **GREEDY))


@pytest.mark.parametrize("variant", ["split", "shared"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_packed_rows_need_no_quadratic_kernel(zoo, device, monkeypatch, variant, dtype):
    monkeypatch.setattr(packed_attention, "_KERNELS", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    folder, ids = zoo.perturbed("llama", variant), token_ids(1, 40).to(device)
    packed = {"position_ids": torch.cat([torch.arange(n) for n in (3, 20, 17)])[None].to(device), "use_cache": False}
    model, reference = load(folder, "packed_sdpa", dtype).to(device), load(folder, "eager").to(device)
    model(ids, labels=ids, **packed).loss.backward()
    assert_same(logits(model, ids, **packed), logits(reference, ids, **packed), BF16)
    assert_differs(logits(model, ids, **packed), logits(reference, ids), 2 * BF16)


SHORT_RUN = ["--max-steps", 8, "--seq-len", 256, "--batch-size", 2, "--lr", 1e-3, "--set", "held_out_examples=4"]


def check_run(out, start, device):
    assert last_step(out)["loss_after"] < last_step(out)["loss_before"]
    assert last_step(out)["recipe"]["precision"] == ("bf16" if device.type == "cuda" else "fp32")
    assert {"model.layers.0.self_attn.twin.q_proj.weight", "model.layers.0.self_attn.diff_mix.g"} <= changed(out, start)


def test_a_short_fine_tune_through_the_command(zoo, device, out, tmp_path):
    run([sys.executable, "-m", "diffattn_cli", "finetune", zoo.converted(), out, *SHORT_RUN], tmp_path)
    check_run(out, zoo.converted(), device)


def test_the_defaults_fill_the_card_and_step_down_when_it_is_full(wide, device, tmp_path, out, monkeypatch):
    """A rehearsal cannot cap its memory, so there the first try is made to fail."""
    start, on_gpu = wide("split"), device.type == "cuda"
    usual = {"max_steps": 3, "seq_len": 256, "batch_size": 32, "held_out_examples": 0, "precision": "fp32"}
    usual |= {"data": [{"text": SAMPLE_TEXT.read_text("utf-8")}]}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        usual |= {"batch_size": 2}
    roomy = diffattn.finetune(start, tmp_path / "roomy", **usual)
    assert (roomy.recipe["micro_batch_size"], roomy.recipe["gradient_checkpointing"]) == (32 if on_gpu else 1, False)
    with ExitStack() as stack:
        if on_gpu:
            share = 0.8 * torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties().total_memory
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(share)
        else:
            short_of_memory(monkeypatch, 1, lambda trainer: not trainer.model.is_gradient_checkpointing)
        tight = diffattn.finetune(start, out, **usual)
    assert tight.recipe != roomy.recipe
    assert update_distance(out, roomy.output, start) < 0.1  # the weights are saved in bf16


def test_fp16_follows_fp32_with_the_head_in_training(zoo, device, tmp_path, out):
    """A CPU cannot train in fp16, so a rehearsal takes bf16."""
    start, usual = zoo.perturbed(), {"recipe": "full", "max_steps": 8, "seq_len": 256, "batch_size": 8, "lr": 1e-3}
    usual |= {"data": [{"text": f"{n}" + " a" * 200} for n in range(200)], "log_every": 1}  # one token is most of it
    low = diffattn.finetune(start, out, precision="fp16" if device.type == "cuda" else "bf16", **usual)
    exact = diffattn.finetune(start, tmp_path / "fp32", precision="fp32", **usual)
    gain = exact.loss_before - exact.loss_after
    assert gain > 0.1 and low.loss_before - low.loss_after > gain / 2  # the first steps may go to finding the scale
    assert "grad_norm" in [entry for entry in log(out) if "loss" in entry][-1]


@pytest.mark.skipif(not is_bitsandbytes_available(), reason="bitsandbytes is not installed")
def test_qlora(zoo, device, out):
    cli("finetune", zoo.converted(), out, "--recipe", "qlora", *SHORT_RUN)
    check_run(out, zoo.converted(), device)
