"""Checkpoints as people really have them, and damaged ones."""

import json
import random
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import diffattn
from diffattn.weights import writing
from diffattn.weights.json_files import MAX_JSON_BYTES
from tests.support import tiny
from tests.support.processes import cli_error
from tests.support.tiny import edit_json, edit_weights, load, logits
from tests.support.tolerances import EXACT, assert_same

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return tiny.save(tiny.random_model("llama"), tmp_path / "sharded", max_shard_size=200_000)


def assert_converts(source, out):
    assert diffattn.convert(source, out).logit_difference < 1e-4
    assert_same(logits(load(out)), logits(load(source)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_source_tensor_stays_bit_for_bit(tmp_path, out, dtype):
    source = tiny.save(tiny.random_model("mixtral").to(dtype), tmp_path / "source")
    diffattn.convert(source, out)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert all(after[name].dtype == dtype and torch.equal(after[name], before[name]) for name in before)
    for name in after.keys() - before.keys():
        if ".twin." in name:
            assert torch.equal(after[name], before[name.replace("twin.", "")])
        else:
            assert ".diff_mix." in name and after[name].dtype == torch.float32
    assert load(out, dtype="auto").dtype == dtype


def test_shards_in_and_out_with_other_files_lying_about(sharded, out, monkeypatch):
    monkeypatch.setattr(writing, "MAX_SHARD_BYTES", 300_000)
    for name in (
        "model-00009-of-00009.safetensors",
        "consolidated.safetensors",
        "optimizer.pt",
        "notes.txt",
        "evil.py",
    ):
        (sharded / name).write_text("junk")
    assert_converts(sharded, out)
    weight_map = json.loads((out / INDEX).read_text())["weight_map"]
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert len(shards) > 2
    assert weight_map == {name: shard for shard, tensors in shards.items() for name in tensors}
    assert not [path for path in out.iterdir() if path.read_bytes() == b"junk"]

    monkeypatch.undo()
    diffattn.convert(sharded, out, overwrite=True)
    assert [path.name for path in out.glob("*safetensors*")] == ["model.safetensors"]


def test_a_single_file_wins_over_an_index_as_in_transformers(sharded, source, out):
    edit_weights(source, lambda tensors: tensors["model.norm.weight"].mul_(2))
    shutil.copy(source / "model.safetensors", sharded)
    assert_converts(sharded, out)
    assert_same(logits(load(out)), logits(load(source)))


def test_a_cache_folder_of_links(sharded, tmp_path, out):
    (tmp_path / "snapshot").mkdir()
    for path in sharded.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(f"../sharded/{path.name}")
    assert_converts(tmp_path / "snapshot", out)
    assert not [path for path in out.iterdir() if path.is_symlink()]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.slow
def test_bin_with_shared_storage_and_legacy_keys(source, out, zipped, shards):
    expected, state = logits(load(source)), load(source).state_dict()
    state = {name: tensor.clone() for name, tensor in state.items()}
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    state["model.layers.0.mlp.up_proj.weight"] = state["model.layers.0.mlp.up_proj.weight"].T.contiguous().T
    (source / "model.safetensors").unlink()
    files = {name: "pytorch_model.bin" if shards == 1 else f"part-{i % 2}.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save(
            {n: t for n, t in state.items() if files[n] == file}, source / file, _use_new_zipfile_serialization=zipped
        )
    if shards > 1:
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    diffattn.convert(source, out)
    assert_same(logits(load(out)), expected)


def test_a_pickle_is_never_run(source, out, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (source / "model.safetensors").unlink()
    torch.save({"x": Payload()}, source / "pytorch_model.bin")
    assert "pytorch_model.bin" in cli_error("convert", source, out)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoints_own_code_is_neither_run_nor_copied(source, out, tmp_path):
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(source / "config.json", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    diffattn.convert(source, out)
    assert not (tmp_path / "ran").exists()
    assert not [path for path in out.glob("*.json") if "custom" in path.read_text()]


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
HEADS = {
    "stored twice": lambda t: t.update({HEAD: t[EMBEDDING].clone()}),
    "diverged": lambda t: t.update({HEAD: t[EMBEDDING] * 2}),
    "only as the head": lambda t: t.update({HEAD: t.pop(EMBEDDING)}),
    "in a bare backbone": lambda t: t.update({name.removeprefix("model."): t.pop(name) for name in list(t)}),
}


@pytest.mark.parametrize("case", HEADS)
def test_a_tied_head(source, out, case):
    edit_weights(source, HEADS[case])
    assert_converts(source, out)


def test_a_config_saved_on_windows(source, out):
    expected = logits(load(source))
    text = (source / "config.json").read_text().replace('"dtype"', '"torch_dtype"')
    (source / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    diffattn.convert(source, out)
    assert_same(logits(load(out)), expected, EXACT)


def rename(folder, old, new):
    (folder / old).rename(folder / new)


REFUSED = {
    "lm_head.weight is missing": lambda f: edit_json(f / "config.json", tie_word_embeddings=False),
    "vit.*no causal language model": lambda f: edit_json(f / "config.json", model_type="vit"),
    "'diffllama'": lambda f: edit_json(f / "config.json", model_type="diffllama"),
    "causal language model": lambda f: edit_json(f / "config.json", architectures=["LlamaForTokenClassification"]),
    "score.weight is missing": lambda f: edit_json(f / "config.json", architectures=["LlamaForSequenceClassification"]),
    "quantized .its config": lambda f: edit_json(f / "config.json", quantization_config={"quant_method": "awq"}),
    "quantized .*int8": lambda f: edit_weights(f, lambda t: t.update({EMBEDDING: t[EMBEDDING].to(torch.int8)})),
    "does not name its base": lambda f: rename(f, "config.json", "adapter_config.json"),
    "holds an adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "GGUF": lambda f: rename(f, "config.json", "model.gguf"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "hidden_size": lambda f: edit_json(f / "config.json", hidden_size="wide"),
    "num_hidden_layers": lambda f: edit_json(f / "config.json", num_hidden_layers=10**9),
    "down_proj.weight has shape": lambda f: edit_json(f / "config.json", intermediate_size=65),
    "q_proj.bias is missing": lambda f: edit_weights(f, lambda t: t.pop("model.layers.1.self_attn.q_proj.bias")),
    "no weights": lambda f: (f / "model.safetensors").unlink(),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "model.safetensors is damaged": lambda f: (f / "model.safetensors").write_bytes(b""),
    "header claims": lambda f: (f / "model.safetensors").write_bytes((1 << 60).to_bytes(8, "little") + b"{}"),
    "tokenizer of": lambda f: (f / "tokenizer.json").write_text("{"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_unusable_input_is_refused_before_anything_is_written(source, out, message):
    REFUSED[message](source)
    with pytest.raises(diffattn.CheckpointError, match=message):
        diffattn.convert(source, out)
    assert list(out.parent.iterdir()) == [source]


def test_converted_missing_and_single_file_sources(zoo, out, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "already converted" in cli_error("convert", zoo.converted(), out)
    assert "no folder" in cli_error("convert", tmp_path / "absent", out)
    assert "Give its folder" in cli_error("convert", zoo.source("llama") / "model.safetensors", out)
    assert "--revision" in cli_error("convert", zoo.source("llama"), out, "--revision", "v1")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["missing", "cut", "extended", "emptied"])
def test_a_damaged_shard_is_named(sharded, out, damage):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    content = shard.read_bytes()
    shard.unlink()
    if damage == "emptied":
        save_file({}, shard)
    elif damage != "missing":
        shard.write_bytes(content[:-4] if damage == "cut" else content + b"tail")
    assert shard.name in cli_error("convert", sharded, out)


@pytest.mark.parametrize(
    "name", ["../source/model.safetensors", "/etc/hostname", "..\\x.safetensors", "C:x", "a\0", "", 3]
)
def test_a_shard_name_cannot_leave_the_folder(sharded, source, out, name):
    edit_json(sharded / INDEX, weight_map={EMBEDDING: name})
    message = cli_error("convert", sharded, out)
    assert INDEX in message and "not inside its folder" in message


def test_oversized_indexes_and_headers_are_refused_unread(sharded, source, out):
    with (sharded / INDEX).open("r+b") as stream:
        stream.truncate(MAX_JSON_BYTES + 1)
    assert f"{INDEX} has 100,000,001 bytes" in cli_error("convert", sharded, out)
    with (source / "model.safetensors").open("r+b") as stream:
        stream.write((MAX_JSON_BYTES + 1).to_bytes(8, "little"))
        stream.truncate(2 * MAX_JSON_BYTES)
    assert "header claims 100,000,001" in cli_error("convert", source, out)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1.5,
    float("nan"),
    "",
    "F32",
    "I8",
    "../x",
    "\ud800",
    [],
    {},
    [[]],
    [0, 0],
    [-1, 4],
]


def mutate_value(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate(content, is_shard, rng):
    start, end = (8, 8 + int.from_bytes(content[:8], "little")) if is_shard else (0, len(content))
    position, how = rng.randrange(end), rng.random()
    if how < 0.15:
        return content[:position]
    if how < 0.45:
        return content[:position] + rng.randbytes(1) + content[position + 1 :]
    text = json.dumps(mutate_value(json.loads(content[start:end]), rng)).encode()
    return (len(text).to_bytes(8, "little") if is_shard else b"") + text + content[end:]


@pytest.mark.slow
def test_mutated_headers_and_indexes_never_end_in_a_traceback(sharded, out):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        path = rng.choice([sharded / INDEX, rng.choice(sorted(sharded.glob("*.safetensors")))])
        original = path.read_bytes()
        path.write_bytes(mutate(original, path.name != INDEX, rng))
        try:
            diffattn.convert(sharded, out, dry_run=True)
        except diffattn.CheckpointError as error:
            assert "sharded" in str(error) or "safetensors" in str(error)
            refused += 1
        path.write_bytes(original)
    assert refused > 200
