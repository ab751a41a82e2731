"""Pushing, against a stand-in for the Hub."""

import json
import re
import shlex
import shutil
import sys
import time

import pytest
import transformers
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from packaging.version import Version
from safetensors.torch import load_file, save_file

import diffattn
from diffattn.conversion import conversion
from diffattn.finetuning import training
from diffattn.hub_configs.card import model_card
from tests.support.processes import ROOT, WITHOUT_DIFFATTN, cli, cli_error, listing, run
from tests.support.tiny import edit_json, load, logits, token_ids
from tests.support.tolerances import assert_differs, assert_same

SHORT = ["--max-steps", 2, "--lr", 0.01, "--set", "held_out_examples=2"]


@pytest.fixture(autouse=True)
def logged_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "writer")
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))


@pytest.fixture(scope="module")
def tuned(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "model"
    cli("finetune", zoo.converted(), folder, *SHORT)
    return folder


def snippet(files):
    return re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_stranger_loads_models_and_adapters_by_repo_id(zoo, hub, tuned, tmp_path):
    cli("convert", zoo.source("llama"), tmp_path / "converted", "--push-to-hub", "acme/base", "--public")
    assert "Pushed " + hub.url in cli("push", tuned, "acme/tuned", "--public")
    cli("push", tuned, "acme/adapter", "--adapter", "--base", "acme/base", "--public")
    cli("export", tuned, tmp_path / "export", "--to", "stock", "--push-to-hub", "acme/export", "--public")
    load(tuned).push_to_hub("acme/method")
    assert hub.files("acme/adapter").keys() == {
        ".gitattributes",
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        *("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    }

    loaders = {name: snippet(hub.files(f"acme/{name}")) for name in ("tuned", "adapter", "export")}
    loaders["method"] = "model = AutoModelForCausalLM.from_pretrained('acme/method', trust_remote_code=True)"
    if Version(transformers.__version__) >= Version("5.27"):  # 5.17 cannot load any adapter's `modules_to_save`
        loaders["auto"] = "model = AutoModelForCausalLM.from_pretrained('acme/adapter', trust_remote_code=True)"
    save_file({"ids": token_ids()}, tmp_path / "ids.safetensors")
    code = WITHOUT_DIFFATTN + "from safetensors.torch import *; ids, found = load_file('ids.safetensors')['ids'], {}\n"
    code += "".join(f"{loader}\nfound[{name!r}] = model(ids).logits.detach()\n" for name, loader in loaders.items())
    stranger = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    run([sys.executable, "-c", code + "save_file(found, 'logits.safetensors')"], tmp_path, **stranger)
    for name, found in load_file(tmp_path / "logits.safetensors").items():
        assert_same(found, logits(load(tuned)), name=name)
        assert_differs(found, logits(load(zoo.converted())))


def test_nothing_private_is_uploaded(zoo, hub, tuned, tmp_path):
    folder = shutil.copytree(tuned, tmp_path / "model")
    for name in ("train.jsonl", ".env", "token", "run.py", "optimizer.pt", "driver_licenses.csv", "license_keys.txt"):
        (folder / name).write_text("secret")
    edit_json(folder / "config.json", _name_or_path=str(folder))
    edit_json(folder / "tokenizer_config.json", name_or_path=str(folder), special_tokens_map_file=str(folder / "map"))
    (folder / "README.md").write_text(f"---\nbase_model: {folder}\nlicense: mit\n---\nMy own words.")
    before = listing(folder)
    cli("push", zoo.converted(), "acme/base")
    cli("push", folder, "acme/tuned")
    cli("push", folder, "acme/adapter", "--adapter", "--base", "acme/base")
    for repo in ("acme/tuned", "acme/adapter"):
        for name, content in hub.files(repo).items():
            assert "/" not in name
            assert not any(text.encode() in content for text in ("secret", "writer", str(tmp_path.parent))), name
    card = ModelCard(hub.files("acme/tuned")["README.md"].decode())
    assert (card.data.license, card.text.strip()) == ("mit", "My own words.")
    assert listing(folder) == before


@pytest.mark.parametrize("route", ["command", "method"])
def test_stale_weights_go_in_the_same_commit(zoo, hub, route):
    old = ["model.safetensors", "pytorch_model.bin", "model-00001-of-00009.safetensors", "adapter_config.json"]
    hub.add("acme/tiny", dict.fromkeys([*old, "notes.md", "onnx/model.safetensors"], b"old"))
    if route == "command":
        cli("push", zoo.perturbed(), "acme/tiny", "--overwrite")
    else:
        load(zoo.perturbed()).push_to_hub("acme/tiny", max_shard_size=400_000)
    assert len(hub.commits) == 2
    assert {name for name, content in hub.files("acme/tiny").items() if content == b"old"} == {
        "notes.md",
        "onnx/model.safetensors",
    }


def test_a_push_removes_only_the_kinds_of_files_that_it_uploads(zoo, hub, tuned):
    of_a_model = {"diff_hub.py", "training_log.jsonl"}
    for repo in ("acme/base", "acme/adapter"):
        hub.add(repo, dict.fromkeys([*of_a_model, "vocab.txt", "notes.md"], b"old"))
    cli("push", zoo.converted(), "acme/base")
    cli("push", tuned, "acme/adapter", "--adapter", "--base", "acme/base")
    for repo, left in (("acme/base", {"notes.md"}), ("acme/adapter", {"notes.md", *of_a_model})):
        assert {name for name, content in hub.files(repo).items() if content == b"old"} == left


def test_a_model_of_an_earlier_release_goes_up_with_all_the_code_that_it_imports(hub, tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/272e5f3.tar.xz", tmp_path)
    stored = tmp_path / "format-1/split"
    cli("push", stored, "acme/tiny")
    code = {name: content for name, content in hub.files("acme/tiny").items() if name.endswith(".py")}
    assert code == {path.name: path.read_bytes() for path in stored.glob("*.py")} and "diff_hub.py" in code


@pytest.mark.slow
def test_private_repos_branches_and_the_token_file(zoo, hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text("writer\n")
    cli("push", zoo.converted(), "tiny", "--private", "--revision", "v2")
    cli(
        "finetune",
        "acme/tiny",
        tmp_path / "tuned",
        "--revision",
        "v2",
        *SHORT,
        "--push-to-hub",
        "acme/tiny@tuned",
        "--private",
    )
    assert hub.private == {"acme/tiny"}
    assert ["model.safetensors" in hub.files("acme/tiny", branch) for branch in ("main", "v2", "tuned")] == [
        False,
        True,
        True,
    ]
    cli("push", tmp_path / "tuned", "acme/adapter", "--adapter", "--public")  # it knows its base
    config = json.loads(hub.files("acme/adapter")["adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", hub.refs["acme/tiny"]["v2"])
    assert "is public" in cli_error("push", zoo.converted(), "acme/adapter", "--private")


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "acme/new", "hf auth login"),
        ("expired", "acme/new", "rejected the token"),
        ("reader", "acme/new", "may not write"),
        ("reader", "acme/existing", "may not write"),
        ("writer", "other/new", "may not write"),
        ("writer", "a/b/c", "not a Hub repo id"),
    ],
)
@pytest.mark.slow
def test_access_is_checked_before_long_work(zoo, hub, out, monkeypatch, token, repo, message):
    hub.add("acme/existing", {})
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(conversion, "write_model", None)
    monkeypatch.setattr(training, "train", None)
    commands = [
        ["convert", zoo.source("llama"), out],
        ["finetune", zoo.converted(), out],
        ["export", zoo.converted(), out, "--to", "stock"],
        [
            "retrofit",
            zoo.source("llama"),
            out,
            "--tasks",
            "perplexity",
            "--max-steps",
            1,
            "--set",
            "held_out_examples=1",
        ],
    ]
    for command in commands:
        assert message in cli_error(*command, "--push-to-hub", repo)
    assert not out.exists() and len(hub.commits) == 1


@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [
        ("/auth-check/", 429, "rate limit"),
        ("/commit/", 429, "rate limit"),
        ("/lfs/", 429, "rate limit"),
        ("/lfs/", "drop", "upload failed"),
        ("/commit/", "drop", "upload failed"),
    ],
)
@pytest.mark.slow
def test_a_fault_ends_in_a_retry_or_a_message_and_never_in_half_a_repo(zoo, hub, where, fault, message):
    cli("push", zoo.converted(), "acme/tiny")
    old, local = hub.files("acme/tiny"), listing(zoo.perturbed())
    hub.faults = [(where, fault, 99)]
    assert message in cli_error("push", zoo.perturbed(), "acme/tiny")
    assert hub.files("acme/tiny") == old
    hub.faults = [(where, fault, 2)]
    hub.objects.clear()
    cli("push", zoo.perturbed(), "acme/tiny")
    assert hub.faults[0][2] == 0
    assert hub.files("acme/tiny")["model.safetensors"] == local["model.safetensors"]
    assert listing(zoo.perturbed()) == local


def test_an_adapter_needs_its_own_base_and_its_own_repo(zoo, hub, tuned):
    cli("push", tuned, "acme/tuned")
    cli("push", zoo.converted(), "acme/base")
    assert "--base" in cli_error("push", tuned, "acme/adapter", "--adapter")
    assert "not the model" in cli_error("push", tuned, "acme/adapter", "--adapter", "--base", "acme/tuned")
    assert "repo of its own" in cli_error("push", tuned, "acme/base", "--adapter", "--base", "acme/base")
    assert "no adapter/" in cli_error("push", zoo.converted(), "acme/adapter", "--adapter")


def test_the_source_repo_is_never_replaced(zoo, hub, out):
    hub.add("acme/tiny", listing(zoo.source("llama")))
    assert "this model's source" in cli_error("convert", "acme/tiny", out, "--push-to-hub", "acme/tiny")
    assert len(hub.commits) == 1


@pytest.mark.slow
def test_the_card_states_what_was_done_and_measured(zoo, hub, tmp_path):
    hub.add("acme/my_tiny", listing(zoo.source("llama")) | {"README.md": b"---\nlicense: mit\n---\n"})
    result = diffattn.retrofit(
        "acme/my_tiny",
        tmp_path / "out",
        variant="shared",
        max_steps=2,
        held_out_examples=2,
        tasks="perplexity",
        push_to_hub="acme/new",
    )
    card = ModelCard(hub.files("acme/new")["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("acme/my_tiny", "mit")
    assert "variant shared" in card.text and f"{result.model.loss_after:.3f}" in card.text
    assert all(verdict in card.text for verdict in result.evaluation.verdicts)
    assert yaml.safe_load(re.search(r"```yaml\n(.*?)```", card.text, re.DOTALL)[1]) == result.model.recipe
    assert "Measured" not in (tmp_path / "out/converted/README.md").read_text()


def test_odd_characters_stay_text(tmp_path):
    odd = "x`\n```\n---\n<script>[a](b) **{{ 7 }}** # |"
    steps = [{"command": "convert", "variant": odd}, {"command": odd, "recipe": {"prompt": odd}}]
    (tmp_path / "README.md").write_text(
        f"---\n{yaml.safe_dump({'license': 'other', 'license_name': 'a: [b] #c'})}---\n"
    )
    config = transformers.LlamaConfig(diff_variant=odd)
    card = ModelCard(model_card(tmp_path, config, {"source": {"repo_id": odd}, "steps": steps, "evaluation": [odd]}))
    assert (card.data.license_name, card.data.base_model) == ("a: [b] #c", None)
    blocks = MarkdownIt().parse(card.text)
    inline = [part for block in blocks for part in block.children or []]
    assert {part.type for part in inline} == {"text"}
    assert sum(" ".join(odd.split()) in part.content for part in inline) == 4
    assert [yaml.safe_load(block.content) for block in blocks if block.info == "yaml"] == [{"prompt": odd}]


def test_a_card_that_the_hub_would_refuse_stops_the_command_before_its_work(hub, source, out):
    (source / "README.md").write_text("---\nlicense: unheard-of\n---\n")
    for command in (["finetune", source, out, "--max-steps", 1, "--push-to-hub"], ["push", source]):
        assert "refuses the metadata" in cli_error(*command, "acme/tiny")
    assert not out.exists() and not hub.refs


@pytest.mark.parametrize(
    ("written", "meant"), [("no", "no"), ("[en, no]", ["en", "no"]), ("[en, false]", ["en", "no"])]
)
def test_norwegian_stays_a_language(hub, source, out, written, meant):
    (source / "README.md").write_text(f"---\nlanguage: {written}\n---\n")
    cli("convert", source, out, "--push-to-hub", "acme/converted")
    cli("push", source, "acme/source")
    for repo in ("acme/converted", "acme/source"):
        assert ModelCard(hub.files(repo)["README.md"].decode()).data.language == meant


@pytest.mark.parametrize("fault", [403, 413, "drop"])
def test_a_failed_upload_names_the_command_that_finishes_it(zoo, hub, tmp_path, fault):
    hub.faults.append(("/commit/", fault, 99))
    message = cli_error("convert", zoo.smallest(), tmp_path / "my $model", "--push-to-hub", "acme/tiny@v2", "--private")
    assert "The model is safe" in message and "config.json" not in hub.files("acme/tiny", "v2")
    hub.faults.clear()
    cli(*shlex.split(message.partition("To upload it: diffattn ")[2]))
    assert "config.json" in hub.files("acme/tiny", "v2") and "acme/tiny" in hub.private


@pytest.mark.parametrize(
    ("licence", "name", "credit", "warned"),
    [
        ("license: llama3.2", "tickets", "Built with Llama", True),
        ("license: llama3.2", "Llama-3.2-tickets", "Built with Llama", False),
        ("license: llama3", "llama-tickets", "Built with Meta Llama 3", True),
        ("license: other\nlicense_name: llama4", "Llama-tickets", "Built with Llama", False),
        ("license: mit", "tickets", None, False),
    ],
)
def test_llamas_licence_is_followed(hub, source, out, licence, name, credit, warned):
    (source / "README.md").write_text(f"---\n{licence}\n---\n")
    assert ("name begin with" in cli("convert", source, out, "--push-to-hub", f"acme/{name}")) == warned
    files = hub.files(f"acme/{name}")
    assert re.findall(r"\*\*(Built.*)\*\*", files["README.md"].decode()) == [credit] * bool(credit)
    assert (b"Community License, Copyright" in files.get("NOTICE", b"")) == bool(credit)
