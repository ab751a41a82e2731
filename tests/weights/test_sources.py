"""Adapters, training checkpoints, loaded models and rows in memory, wherever a model or data is taken."""

import json
import shutil

import datasets
import pytest
import sentencepiece
import torch
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn
from diffattn.weights import adapters
from diffattn.weights.opening import open_model
from tests.support import tiny
from tests.support.processes import cli, cli_error, listing
from tests.support.runs import changed, last_step
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

ROWS = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(9)]
SHORT = {"max_steps": 2, "seq_len": 48, "batch_size": 1, "held_out_examples": 0, "lr": 0.02}
BRIEF = {"tasks": "perplexity", "lengths": [32], "samples": 2}


def adapter_of(model, folder, config=None):
    """Saves a perturbed adapter, and returns the model that has it."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, config or LoraConfig(target_modules="all-linear", r=2)).eval()
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


ADAPTERS = {
    "dora": ("llama", LoraConfig(use_dora=True, use_rslora=True, rank_pattern={"v_proj": 3}, bias="all")),
    "embedding": ("llama", LoraConfig(target_modules=["embed_tokens", "q_proj"])),
    "whole head": ("llama", LoraConfig(modules_to_save=["lm_head"])),
    "some tokens": ("llama", LoraConfig(trainable_token_indices=list(range(4, 200)))),
    "ia3": ("llama", IA3Config()),
    "loha": ("llama", LoHaConfig(target_modules=["q_proj", "up_proj"])),
    "lokr": ("llama", LoKrConfig(target_modules=["q_proj", "up_proj"])),
    "conv1d": ("gpt2", LoraConfig(fan_in_fan_out=True)),
    "experts": ("qwen3_moe", LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
    "wrapper": ("gemma3", LoraConfig(target_modules=["q_proj", "v_proj"])),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.slow
def test_an_adapter_converts_to_what_it_computes(zoo, tmp_path, out, monkeypatch, kind):
    monkeypatch.setattr(adapters, "_BYTES_AT_ONCE", 1)  # a layer at a time
    family, config = ADAPTERS[kind]
    expected = logits(adapter_of(load(zoo.source(family)), tmp_path / "adapter", config))
    diffattn.convert(tmp_path / "adapter", out, verify=False)
    assert_same(logits(load(out)), expected)
    assert_differs(expected, logits(load(zoo.source(family))))
    assert ("lm_head.weight" in load_file(out / "model.safetensors")) == (
        kind in ("embedding", "whole head", "experts")
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_tokens_and_its_chat_template(zoo, tmp_path, out):
    model, tokenizer = load(zoo.source("llama")), tiny.tokenizer("{{ messages[0].content }}!")
    tokenizer.add_tokens([f"<new{n}>" for n in range(80)])
    model.resize_token_embeddings(len(tokenizer) + 64)
    expected = logits(adapter_of(model, tmp_path / "adapter"))
    tokenizer.save_pretrained(tmp_path / "adapter")
    diffattn.convert(tmp_path / "adapter", out)
    assert_same(logits(load(out)), expected)
    written = AutoTokenizer.from_pretrained(out)
    assert (len(written), written.chat_template) == (len(tokenizer), tokenizer.chat_template)
    assert expected.shape[-1] > tiny.VOCABULARY and (out / "generation_config.json").exists()


@pytest.mark.slow
def test_tensors_that_the_class_ignores_pass_through_a_merge(zoo, tmp_path, out):
    start = shutil.copytree(zoo.source("gpt2"), tmp_path / "start")
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    tiny.edit_weights(start, lambda tensors: tensors.update(masks))
    diffattn.finetune(start, out, data=ROWS, **SHORT)
    expected = logits(PeftModel.from_pretrained(load(start), out / "adapter"))
    assert_differs(expected, logits(load(start)))
    for model in (open_model(out), open_model(out / "checkpoints/checkpoint-2")):
        assert_same(logits(model.from_pretrained()), expected)
        assert all(torch.equal(model.tensors[name].load(), mask) for name, mask in masks.items())


@pytest.mark.slow
def test_an_adapter_of_a_converted_model_works_in_every_command(zoo, tmp_path, hub, monkeypatch):
    folder, config = tmp_path / "adapter", LoraConfig(target_modules=["q_proj"], modules_to_save=["diff_mix"])
    adapted = adapter_of(load(zoo.perturbed()), folder, config)
    assert diffattn.inspect(folder).layers != diffattn.inspect(zoo.perturbed()).layers
    assert_same(logits(load(diffattn.export(folder, tmp_path / "plain", to="stock").output)), logits(adapted))

    outcomes = diffattn.evaluate([folder, adapted, zoo.perturbed()], tmp_path / "report", ablation=False, **BRIEF)
    merged, loaded, base = (o["perplexity"]["scores"]["loss"] for o in outcomes.results["outcomes"].values())
    assert merged == pytest.approx(loaded, abs=1e-4) and merged != pytest.approx(base, abs=1e-2)

    tuned = diffattn.finetune(
        folder, tmp_path / "tuned", data=ROWS, recipe="full", **SHORT | {"lr": 1e-9, "lambda_lr": 1e-9}
    )
    assert_same(logits(load(tuned.output)), logits(adapted))
    assert "Merged with a local adapter" in (tuned.output / "README.md").read_text()
    assert (
        str(tmp_path) not in (tuned.output / "diffattn.json").read_text()
        and not last_step(tuned.output)["all_data_hashed"]
    )

    monkeypatch.setenv("HF_TOKEN", "writer")
    diffattn.push(folder, "acme/merged")
    assert_same(logits(AutoModelForCausalLM.from_pretrained("acme/merged")), logits(adapted))
    assert "overlaps the input" in cli_error("export", folder, zoo.perturbed(), "--to", "stock", "--overwrite")


@pytest.mark.slow
def test_an_adapter_on_the_hub_takes_its_base_at_the_revision_that_it_names(zoo, tmp_path, out, hub):
    expected = logits(adapter_of(load(zoo.source("llama")), tmp_path / "adapter"))
    commit = hub.add("acme/base", listing(zoo.source("llama")))
    hub.add("acme/base", listing(zoo.source("mistral")))
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="acme/base", revision=commit)
    hub.add("acme/adapter", listing(tmp_path / "adapter"))
    cli("convert", "acme/adapter", out)
    assert_same(logits(load(out)), expected)
    assert "(https://huggingface.co/acme/adapter)" in (out / "README.md").read_text()


def _without_a_tensor(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")


def _setting(**changes):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **changes)


FAULTS = {
    "does not name its base": _setting(base_model_name_or_path=None),
    "To name another base, give --base": _setting(base_model_name_or_path="/a/b/c"),
    "names itself": lambda folder: _setting(base_model_name_or_path=str(folder))(folder),
    "there is no place for": _setting(target_modules=["q_proj"]),
    "size mismatch": _setting(r=3),
    "it lacks": _without_a_tensor,
    "has the type 'XLORA'": _setting(peft_type="XLORA"),
    "has megatron_config": _setting(megatron_config={"a": 1}),
    "adapter_model.safetensors is missing": lambda folder: (folder / "adapter_model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_adapter_is_refused(zoo, tmp_path, out, message):
    adapter_of(load(zoo.smallest()), tmp_path / "adapter")
    FAULTS[message](tmp_path / "adapter")
    assert message in cli_error("convert", tmp_path / "adapter", out) and not out.exists()


@pytest.mark.parametrize("recipe", ["lora", "second-map", "temperature"])
@pytest.mark.slow
def test_our_own_adapter_and_checkpoints_open_as_the_model_at_their_step(zoo, tmp_path, out, recipe):
    start = shutil.copytree(
        zoo.smallest() if recipe == "temperature" else zoo.smallest_converted("paper"), tmp_path / "start"
    )
    diffattn.finetune(start, out, data=ROWS, recipe=recipe, save_every=1, **SHORT | {"lr": 0.3})
    first, last = (open_model(out / f"checkpoints/checkpoint-{step}") for step in (1, 2))
    expected = logits(load(out))
    assert_same(logits(last.from_pretrained()), expected)
    assert_differs(logits(first.from_pretrained()), expected, 1e-4)
    tiny.edit_weights(start, lambda tensors: tensors["model.norm.weight"].add_(1))
    assert "is not the model that" in cli_error("inspect", last.name)
    if recipe == "lora":  # it needs no base
        assert_same(logits(open_model(out / "adapter").from_pretrained()), expected)


@pytest.mark.slow
def test_a_loaded_model_is_measured_like_its_folder_and_left_as_it_was(zoo, tmp_path):
    offloading = {"device_map": "auto", "max_memory": {"cpu": 600_000}}
    offloaded = load(zoo.perturbed(), offload_folder=tmp_path / "offload", **offloading)
    model = load(zoo.perturbed()).train()
    assert "disk" in offloaded.hf_device_map.values()
    assert diffattn.inspect(model) == diffattn.inspect(offloaded) == diffattn.inspect(zoo.perturbed())
    generation, before = model.generation_config, logits(model)
    options = BRIEF | {"tasks": "perplexity,quantization", "ablation": False}
    outcomes = diffattn.evaluate([zoo.perturbed(), model], tmp_path / "report", **options).results["outcomes"]
    assert outcomes["DiffLlamaForCausalLM"] == outcomes[zoo.perturbed().name]
    assert model.training and model.generation_config is generation and torch.equal(logits(model), before)
    model.model.norm.weight.data += 1
    with pytest.raises(diffattn.SettingsError, match="the models changed"):
        diffattn.evaluate([zoo.perturbed(), model], tmp_path / "report", **options)


def test_a_model_from_a_config_needs_a_tokenizer(zoo, tmp_path):
    model = tiny.random_model("llama")
    with pytest.raises(diffattn.CheckpointError, match="--tokenizer"):
        diffattn.evaluate(model, tmp_path / "a", **BRIEF)
    by_object, by_path = (
        diffattn.evaluate(model, tmp_path / name, tokenizer=tokenizer, **BRIEF).results["outcomes"]
        for name, tokenizer in (("a", tiny.tokenizer()), ("b", zoo.smallest()))
    )
    assert by_object == by_path and by_path["LlamaForCausalLM"]["perplexity"]["scores"]


def test_what_cannot_take_a_loaded_model_says_so(zoo, tmp_path, out):
    model = load(zoo.smallest())
    for command in (diffattn.convert, diffattn.finetune, diffattn.retrofit):
        with pytest.raises(diffattn.CheckpointError, match="save_pretrained"):
            command(model, out)
    with pytest.raises(diffattn.CheckpointError, match="not a PeftModelForCausalLM"):
        diffattn.evaluate(get_peft_model(model, PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=2)), out)
    with pytest.raises(diffattn.CheckpointError, match="merge_and_unload"):
        diffattn.inspect(adapter_of(model, tmp_path / "adapter"))


def test_rows_in_memory_give_the_examples_of_the_same_file(zoo, tmp_path, out):
    def read(data, **options):
        reports = diffattn.finetune(zoo.smallest(), out, data=data, dry_run=True, **SHORT, **options).data
        return [report.fingerprint for report in reports]

    (path := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    table, (expected,), (other,) = datasets.Dataset.from_list(ROWS), read(path), read(ROWS[:4])
    splits = datasets.DatasetDict(test=table.select(range(4)), train=table)
    for data in (
        ROWS,
        iter(ROWS),
        table,
        table.with_format("pandas"),
        table.to_iterable_dataset(),
        splits,
        tmp_path.glob("*.json"),
    ):
        assert read(data) == [expected] != [other]
    assert read([table, ROWS[:4], path]) == [expected, other, expected]
    assert read(splits, eval_data=splits) == read(ROWS, eval_data=ROWS[:4])
    faults = {
        "data, row 2: the fields a fit": [ROWS[0], {"a": "b"}],
        "no train split": {"text": ["a"]},
        "DataFrame": table.to_pandas(),
    }
    for message, data in faults.items():
        with pytest.raises(diffattn.DataError, match=message):
            read(data)


@pytest.mark.slow
def test_a_second_round_trains_the_differential_model_as_it_is(zoo, out):
    start = zoo.smallest_converted("shared")
    assert "first round's control" in cli_error("retrofit", start, out, "--control")
    assert "already converted, to shared" in cli_error("retrofit", start, out, "--variant", "v2")
    result = diffattn.retrofit(start, out, data=ROWS, **SHORT, **BRIEF)
    assert any(".twin." in name for name in changed(result.model.output, start)) and not (out / "converted").exists()
    assert json.loads((out / "model/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(start)
    assert result.evaluation.report.is_file()


@pytest.mark.slow
def test_a_checkpoint_with_only_a_sentencepiece_tokenizer(source, tmp_path, out):
    for path in [*source.glob("tokenizer*"), source / "chat_template.jinja"]:
        path.unlink()
    text = "the keeper of the lighthouse counted her steps"
    with (source / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 300, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, minloglevel=2, **options
        )
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tuned = diffattn.finetune(diffattn.convert(source, out).output, tmp_path / "tuned", data=ROWS, **SHORT).output
    pieces = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    assert AutoTokenizer.from_pretrained(tuned)(text, add_special_tokens=False).input_ids == pieces.encode(text)
