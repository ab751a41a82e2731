"""Who can see an upload, and what it may replace."""

import shutil

import pytest

import diffattn
from tests.support.processes import cli, cli_error, listing
from tests.support.rows import write_text
from tests.support.tiny import edit_weights

SHORT = {"max_steps": 1, "seq_len": 200, "held_out_examples": 0}


@pytest.fixture(autouse=True)
def logged_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "writer")


def test_a_new_repo_is_private_unless_it_is_asked_to_be_public(zoo, hub, tmp_path):
    cli("push", zoo.smallest_converted(), "acme/pushed")
    cli("convert", zoo.smallest(), tmp_path / "a", "--push-to-hub", "acme/converted")
    cli("push", zoo.smallest_converted(), "acme/pushed-openly", "--public")
    cli("convert", zoo.smallest(), tmp_path / "b", "--push-to-hub", "acme/converted-openly", "--public")
    assert hub.private == {"acme/pushed", "acme/converted"} and len(hub.refs) == 4
    assert "is private" in cli_error("push", zoo.smallest_converted(), "acme/pushed", "--public")
    assert "contradict" in cli_error("push", zoo.smallest_converted(), "acme/new", "--public", "--private")
    assert "--push-to-hub" in cli_error("convert", zoo.smallest(), tmp_path / "c", "--public")


@pytest.mark.parametrize("restriction", ["private", "gated"])
def test_a_restricted_source_does_not_reach_a_public_repo_unasked(zoo, hub, out, restriction):
    hub.add("acme/source", listing(zoo.smallest()))
    hub.add("acme/open", {})
    cli("convert", "acme/source", out, "--push-to-hub", "acme/open")
    getattr(hub, restriction).add("acme/source")
    assert "private or gated" in cli_error("push", out, "acme/open")
    cli("push", out, "acme/open", "--public")


def test_nor_does_a_private_model_between_a_public_source_and_the_upload(zoo, hub, out):
    hub.add("acme/source", listing(zoo.smallest()))
    hub.add("acme/open", {})
    cli("convert", "acme/source", out / "first", "--push-to-hub", "acme/secret")
    cli("export", "acme/secret", out / "second", "--to", "stock")
    assert "acme/secret, which is private" in cli_error("push", out / "second", "acme/open")
    cli("push", out / "first", "acme/open")


def test_an_unrelated_model_is_replaced_only_with_overwrite(zoo, hub, tmp_path):
    other = shutil.copytree(zoo.smallest(), tmp_path / "other")  # of the same shape, and from a folder too
    edit_weights(other, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    cli("convert", other, tmp_path / "converted", "--push-to-hub", "acme/ours")
    hub.add("acme/theirs", listing(other))
    for repo in ("acme/ours", "acme/theirs"):
        before = hub.files(repo)
        assert "--overwrite" in cli_error("push", zoo.smallest_converted(), repo)
        assert "--overwrite" in cli_error("convert", zoo.smallest(), tmp_path / "refused", "--push-to-hub", repo)
        cli("push", zoo.smallest_converted(), repo, "--revision", "new")
        assert hub.files(repo) == before and not (tmp_path / "refused").exists()
        cli("push", zoo.smallest_converted(), repo, "--overwrite")
        assert hub.files(repo)["model.safetensors"] != before["model.safetensors"]


@pytest.mark.slow
def test_models_of_one_config_that_were_pretrained_on_other_data_are_unrelated(zoo, hub, tmp_path):
    settings = {"max_steps": 1, "seq_len": 64, "tasks": "perplexity", "samples": 1, "push_to_hub": "acme/small"}
    diffattn.pretrain(zoo.smallest(), tmp_path / "a", data=write_text(tmp_path / "a.txt", 2000), **settings)
    with pytest.raises(diffattn.HubError, match="--overwrite"):
        diffattn.pretrain(zoo.smallest(), tmp_path / "b", data=write_text(tmp_path / "b.txt", 2000, 1), **settings)


@pytest.mark.slow
def test_a_model_of_the_same_source_and_an_adapter_of_the_same_base_are_updates(zoo, hub, out):
    diffattn.finetune(zoo.smallest_converted(), out, **SHORT)
    for model in (zoo.smallest_converted(), out):
        cli("push", model, "acme/model")
    assert hub.files("acme/model")["model.safetensors"] == (out / "model.safetensors").read_bytes()
    for base in ("acme/base", "acme/copy"):
        cli("push", zoo.smallest_converted(), base)
    for _ in range(2):
        cli("push", out, "acme/adapter", "--adapter", "--base", "acme/base")
    assert "--overwrite" in cli_error("push", out, "acme/adapter", "--adapter", "--base", "acme/copy")
    assert "--overwrite" in cli_error("push", out, "acme/adapter")
