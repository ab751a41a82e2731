"""Adapters whose settings are drawn from PEFT's options. PEFT itself says what each must merge into."""

import random
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import diffattn
from diffattn.weights import adapters
from diffattn.weights.opening import open_model
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import last_step
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")]

TARGETS = [["q_proj", "v_proj"], "all-linear", r".*\.[02]\..*(k_proj|o_proj)", ["down_proj", "lm_head"]]
OTHER_KINDS = {
    "AdaLoraConfig": {"total_step": 10},
    "BOFTConfig": {},
    "FourierFTConfig": {"n_frequency": 20},
    "HRAConfig": {},
    "IA3Config": {"feedforward_modules": []},
    "LoHaConfig": {},
    "LoKrConfig": {},
    "MissConfig": {"r": 8},
    "OFTConfig": {"oft_block_size": 8},
    "RandLoraConfig": {"r": 8},
    "VBLoRAConfig": {"vector_length": 8},
    "VeraConfig": {"r": 4},
}


def drawn_lora(rng):
    options = {
        "r": rng.choice([1, 4]),
        "lora_alpha": rng.choice([2, 16]),
        "target_modules": rng.choice(TARGETS),
        "init_lora_weights": rng.choice([True, False, "gaussian", "pissa", "olora"]),
        "use_rslora": rng.random() < 0.3,
        "use_dora": rng.random() < 0.3,
        "bias": rng.choice(["none", "none", "lora_only", "all"]),
        "rank_pattern": rng.choice([{}, {"v_proj": 3}]),
        "alpha_pattern": rng.choice([{}, {"q_proj": 5}]),
    }
    if options["target_modules"] == TARGETS[0]:
        options |= rng.choice([{"layers_to_transform": [1]}, {"target_modules": ["q_proj", "embed_tokens"]}, {}])
    if "embed_tokens" in options["target_modules"]:
        options["init_lora_weights"] = True
    elif "lm_head" not in options["target_modules"]:
        tables = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": rng.random() < 0.5}
        whole = [{"modules_to_save": ["lm_head"]}, {"modules_to_save": ["input_layernorm", "norm"]}, tables]
        options |= rng.choice([{}, {"trainable_token_indices": list(range(4, 200))}, *whole])
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def saved(model, config, folder):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_merges_as_in_peft(base, folder):
    """PEFT merges a LoRA on one of two tied tables into both. That is not the model that was trained, and ours is."""
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    on_a_table = {"embed_tokens", "lm_head"} & set(adapted.active_peft_config.target_modules)
    expected = logits(adapted if on_a_table and adapted.config.tie_word_embeddings else adapted.merge_and_unload())
    assert_same(logits(open_model(folder).from_pretrained()), expected, 1e-4)
    assert_differs(expected[..., : tiny.VOCABULARY], logits(load(base)))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(6, 150))])
def test_a_drawn_lora_merges_as_in_peft(zoo, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(adapters, "_BYTES_AT_ONCE", 1)  # a layer at a time
    rng = random.Random(seed)
    base = zoo.source(rng.choice(["llama", "qwen3"]))  # with a tied head, and with one of its own
    model, tokenizer = load(base), tiny.tokenizer()
    if rng.random() < 0.4:
        tokenizer.add_tokens([f"<new{n}>" for n in range(80)])
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(tmp_path)
    saved(model, drawn_lora(rng), tmp_path)
    assert_merges_as_in_peft(base, tmp_path)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.sweep] * (kind != "VeraConfig")) for kind in OTHER_KINDS]
)
def test_other_kinds_merge_as_in_peft(zoo, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(adapters, "_BYTES_AT_ONCE", 1)
    config = getattr(peft, kind)(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **OTHER_KINDS[kind])
    saved(load(zoo.source("qwen3")), config, tmp_path)
    assert_merges_as_in_peft(zoo.source("qwen3"), tmp_path)


def test_a_new_end_token_stops_generation_and_a_config_beside_the_adapter_is_passed_over(zoo, tmp_path, out):
    tokenizer, folder = tiny.tokenizer(), tmp_path / "adapter"
    tokenizer.add_special_tokens({"eos_token": "<|over|>"})
    saved(load(zoo.smallest()), peft.LoraConfig(target_modules=["q_proj"]), folder)
    shutil.copy(zoo.smallest() / "config.json", folder)
    assert open_model(folder).from_pretrained().generation_config.eos_token_id == 2
    tokenizer.save_pretrained(folder)
    diffattn.convert(folder, out)
    stops = [2, AutoTokenizer.from_pretrained(out).eos_token_id]
    assert GenerationConfig.from_pretrained(out).eos_token_id == stops == [2, tokenizer.eos_token_id]
    assert open_model(folder).from_pretrained().generation_config.eos_token_id == stops


def test_an_adapter_of_the_language_model_alone_merges_into_its_wrapper(zoo, tmp_path, out):
    text_only = AutoModelForCausalLM.from_pretrained(zoo.source("qwen3_5"))
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"])
    expected = logits(saved(text_only, config, tmp_path / "adapter"))
    diffattn.convert(tmp_path / "adapter", out)
    assert_same(logits(load(out)), expected)
    assert_differs(expected, logits(load(zoo.source("qwen3_5"))))
    assert any("visual" in name for name in open_model(out).tensors)


@pytest.mark.parametrize("start", [True, "pissa"])
def test_names_from_before_a_renaming_reach_their_layers(zoo, tmp_path, monkeypatch, start):
    monkeypatch.setattr(adapters, "_BYTES_AT_ONCE", 1)
    config = peft.LoraConfig(r=2, target_modules=r".*language_model.*\.v_proj", init_lora_weights=start)
    expected = logits(saved(load(zoo.source("gemma3")), config, tmp_path))
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    old = {name.replace("model.language_model", "language_model.model"): t.clone() for name, t in tensors.items()}
    assert old.keys().isdisjoint(tensors)
    save_file(old, path)
    assert_same(logits(open_model(tmp_path).from_pretrained()), expected, 1e-4)
    assert_differs(expected, logits(load(zoo.source("gemma3"))))
    monkeypatch.setattr(adapters, "_places", lambda trained, layout: {name: name for name in trained})
    with pytest.raises(diffattn.CheckpointError):
        open_model(tmp_path).from_pretrained()


def test_a_lora_on_fused_experts_with_another_start(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "_BYTES_AT_ONCE", 1)
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"], "task_type": "CAUSAL_LM"}
    saved(load(zoo.source("qwen3_moe")), peft.LoraConfig(init_lora_weights="gaussian", **options), tmp_path)
    assert_merges_as_in_peft(zoo.source("qwen3_moe"), tmp_path)


@pytest.mark.sweep
def test_base_names_the_base_in_every_command(zoo, tmp_path, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "writer")
    monkeypatch.chdir(tmp_path)
    base = zoo.smallest_converted()
    expected = logits(saved(load(base), peft.LoraConfig(target_modules=["q_proj"]), "adapter"))
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/on/another/machine")
    for command in (
        ["inspect", "adapter"],
        ["export", "adapter", "plain", "--to", "stock"],
        ["collapse", "adapter", "one", "--all", "--tokens", 64, "--seq-len", 32],
        ["finetune", "adapter", "tuned", "--dry-run", "--max-steps", 1],
        ["retrofit", "adapter", "run", "--dry-run", "--max-steps", 1, "--tasks", "perplexity"],
        ["evaluate", base, "adapter", "--out", "report", "--tasks", "outliers", "--lengths", 16, "--samples", 1],
        ["view", "adapter", "--text", "A key.", "--out", "maps"],
        ["push", "adapter", "acme/merged"],
    ):
        assert "--base" in cli_error(*command)
        cli(*command, "--base", base)
    assert_same(logits(load(tmp_path / "plain")), expected)
    assert_differs(expected, logits(load(base)))
    assert "is a whole model" in cli_error("convert", zoo.smallest(), "other", "--base", base)


def test_a_control_matches_the_adapter_of_another_trainer(zoo, tmp_path, out):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj"], modules_to_save=["diff_mix"])
    theirs, _ = saved(load(zoo.converted()), config, tmp_path / "theirs").get_nb_trainable_parameters()
    rows = [{"text": f"Row {n}."} for n in range(9)]
    diffattn.finetune(zoo.source("llama"), out, match=tmp_path / "theirs", data=rows, max_steps=1, held_out_examples=0)
    ours = peft.LoraConfig.from_pretrained(out / "adapter")
    assert (set(ours.target_modules), ours.lora_alpha) == ({"q_proj", "v_proj"}, 12) and ours.r > 4
    assert last_step(out)["trained_parameters"] == pytest.approx(theirs, rel=0.02)
