"""A converted model does what its source did with Transformers, PEFT and TRL."""

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

import diffattn
from diffattn.modeling_diff.diff_mix import VARIANTS
from tests.support import tiny
from tests.support.configs import FIRST
from tests.support.processes import run_python
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, assert_differs, assert_same

pytestmark = pytest.mark.slow

GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_family = pytest.mark.parametrize("family", FIRST)


def test_pipeline(zoo):
    def complete(folder):
        return transformers.pipeline("text-generation", model=str(folder), device="cpu")("It was", **GREEDY)

    assert complete(zoo.converted()) == complete(zoo.source("llama")) != complete(zoo.perturbed())


@each_variant
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])  # full, sliding, and both kinds of layer
def test_generate_with_each_cache(zoo, family, variant):
    model, ids = load(zoo.perturbed(family, variant)), token_ids()
    options = {**GREEDY, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(ids, use_cache=False, **options).logits)
    for cache in ({}, {"cache_implementation": "static"}, {"cache_implementation": "static", "prefill_chunk_size": 4}):
        assert_same(torch.stack(model.generate(ids, **cache, **options).logits), expected)


@each_variant
@pytest.mark.parametrize("family", ["granite", "mistral"])  # some tiny models only repeat one token
def test_beam_search_and_assisted_decoding(zoo, family, variant):
    # In Transformers 5.17, this stock draft fails in its own attention if it has a sliding window.
    window = {"sliding_window": None} if family == "mistral" and transformers.__version__.startswith("5.17.") else {}
    model, draft, ids = load(zoo.perturbed(family, variant)), load(zoo.source(family), **window), token_ids(1)
    beams = model.generate(ids, num_beams=3, **GREEDY)
    assert torch.equal(beams, model.generate(ids, num_beams=3, use_cache=False, **GREEDY))
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(ids, **options)
    assert torch.equal(model.generate(ids, assistant_model=draft, **options), expected)
    assert not torch.equal(draft.generate(ids, **options), expected)  # so some drafts were rejected


@pytest.mark.parametrize(
    ("family", "variant", "backend"),
    [
        pytest.param("llama", "split", "inductor", marks=pytest.mark.sweep),
        ("llama", "split", "eager"),
        ("gemma2", "shared", "eager"),
        pytest.param("phi3", "v2", "eager", marks=pytest.mark.sweep),
        pytest.param("olmo2", "paper", "eager", marks=pytest.mark.sweep),
    ],
)
def test_compiles_to_one_graph(zoo, out, family, variant, backend):
    torch.compiler.reset()
    model = load(zoo.perturbed(family, variant))
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    cache, ids = transformers.StaticCache(model.config, max_cache_len=16), token_ids()
    logits(model, ids[:, :-1], past_key_values=cache)
    assert_same(logits(compiled, ids[:, -1:], past_key_values=cache), logits(model, ids)[:, -1:])


@each_variant
def test_device_map_with_offload_to_disk(zoo, tmp_path, variant):
    folder = zoo.perturbed("llama", variant)
    model = load(folder, device_map="auto", max_memory={"cpu": 600_000}, offload_folder=tmp_path)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert_same(logits(model, token_ids()), logits(load(folder)))


def test_resize_token_embeddings(zoo, tmp_path):
    model = load(zoo.perturbed())
    before = logits(model)
    model.resize_token_embeddings(tiny.VOCABULARY + 16)
    model.save_pretrained(tmp_path)
    after = logits(load(tmp_path))
    assert after.shape[-1] == tiny.VOCABULARY + 16
    assert_same(after[..., : tiny.VOCABULARY], before)


@pytest.mark.sweep
def test_tensor_parallelism_over_two_ranks(tmp_path):
    cases = [("llama", variant) for variant in VARIANTS] + [("qwen3", "split"), ("phi3", "split"), ("olmo2", "v2")]
    folders = []
    for family, variant in cases:
        model = tiny.random_model(family, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=False)
        model.save_pretrained(tmp_path / family)
        folders.append(
            diffattn.convert(tmp_path / family, tmp_path / f"{family}-{variant}", variant=variant, layers="0,2").output
        )
        tiny.perturb(folders[-1])
    code = """
        import sys, torch, torch.distributed as dist
        from transformers.distributed import DistributedConfig
        from tests.support.tiny import load, logits, token_ids
        from pathlib import Path
        from tests.support.tolerances import GRADIENT, assert_same

        for folder in map(Path, sys.argv[1:]):
            whole, cut = load(folder), load(folder, distributed_config=DistributedConfig(tp_size=2))
            assert dist.get_world_size() == 2
            twins = 1 if "grouped" in folder.name else 2
            assert len(cut.model.layers[0].self_attn.twin.q_proj.weight.to_local()) == 16 * twins
            assert_same(logits(cut), logits(whole), name=folder.name)
            for model in (whole, cut):
                model(token_ids(), labels=token_ids()).loss.backward()
            for (name, found), expected in zip(cut.named_parameters(), whole.parameters()):
                gradient = found.grad.full_tensor() if hasattr(found.grad, "full_tensor") else found.grad
                assert_same(gradient, expected.grad, GRADIENT, f"{folder.name} {name}")
    """
    run_python(code, tmp_path, *folders, package=True, ranks=2)


@each_family
@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_classification_heads(zoo, tmp_path, family, auto):
    model, ids = auto.from_pretrained(zoo.perturbed(family), num_labels=3, attn_implementation="eager"), token_ids()
    assert_same(model.model(ids).last_hidden_state, load(zoo.perturbed(family)).model(ids).last_hidden_state)
    labels = ids % 3 if auto is AutoModelForTokenClassification else ids[:, 0] % 3
    model(ids, labels=labels).loss.backward()
    assert model.model.layers[0].self_attn.diff_mix.g.grad.abs().min() > 0
    model.save_pretrained(tmp_path)
    assert_same(logits(auto.from_pretrained(tmp_path, attn_implementation="eager")), logits(model), EXACT)


def adapted(model):
    return {name.split(".", 5)[5].split(".lora_A")[0] for name, _ in model.named_parameters() if ".lora_A." in name}


@each_family
@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_a_users_own_lora_config_reaches_both_groups(zoo, family, targets):
    found = adapted(get_peft_model(load(zoo.perturbed(family, "split")), LoraConfig(target_modules=targets)))
    assert "self_attn.twin.q_proj" in found
    assert found & {"self_attn.q_proj", "self_attn.qkv_proj"}
    if targets:  # and exactly what it reaches in the source, experts included
        plain = adapted(get_peft_model(load(zoo.source(family)), LoraConfig(target_modules=targets)))
        assert found - plain == {"self_attn.twin.q_proj", "self_attn.twin.k_proj"}
        assert plain <= found


@each_variant
def test_a_users_own_adapter_keeps_lambda(zoo, tmp_path, variant):
    folder = zoo.perturbed("llama", variant)
    model = get_peft_model(load(folder), LoraConfig(target_modules="all-linear", modules_to_save=["diff_mix"]))
    model(token_ids(), labels=token_ids()).loss.backward()
    torch.optim.Adam([p for name, p in model.named_parameters() if "diff_mix" in name], lr=0.02).step()
    model.save_pretrained(tmp_path)
    assert_same(logits(PeftModel.from_pretrained(load(folder), tmp_path)), logits(model))
    assert_differs(logits(load(folder)), logits(model))


def test_label_smoothing_shifts_the_labels(zoo, tmp_path):
    def loss(folder):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1)
        trainer = transformers.Trainer(load(folder), arguments)
        return trainer.compute_loss(trainer.model, {"input_ids": token_ids(), "labels": token_ids()})

    assert_same(loss(zoo.converted("qwen2")), loss(zoo.source("qwen2")))


def test_continuous_batching_refuses_two_keys(zoo):
    with pytest.raises(NotImplementedError, match="export"):
        load(zoo.converted()).generate_batch([[5, 6, 7]])


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_given_a_path_trains_our_class(zoo, tmp_path, kind):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    load(zoo.perturbed()).save_pretrained(tmp_path / "again")
    row = (
        {"text": "It was born in 12345."}
        if kind == "SFT"
        else {"prompt": "It was", "chosen": " born", "rejected": " 123"}
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=str(tmp_path / "again"),
        args=getattr(trl, f"{kind}Config")(
            tmp_path / "run", max_steps=4, learning_rate=1e-3, use_cpu=True, bf16=False, logging_steps=1
        ),
        train_dataset=datasets.Dataset.from_list([row] * 8),
        processing_class=AutoTokenizer.from_pretrained(zoo.perturbed()),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert type(trainer.model) is diffattn.DiffLlamaForCausalLM
    assert losses[-1] < losses[0]
    before, after = load(zoo.perturbed()).state_dict(), trainer.model.state_dict()
    assert not [
        name for name in before if ("twin" in name or "diff_mix" in name) and torch.equal(before[name], after[name])
    ]
