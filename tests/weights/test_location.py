"""Models given by Hub id."""

import json

import pytest
from huggingface_hub import ModelCard, constants

import diffattn
from diffattn.weights.opening import open_model
from tests.support.processes import cli, cli_error, listing
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_same

UNNEEDED = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "original/tokenizer.model", "custom.py"], b"junk")


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded(zoo, hub, out):
    hub.add("acme/tiny", listing(zoo.source("llama")) | UNNEEDED)
    commit = hub.add("acme/tiny", listing(zoo.source("qwen3")) | UNNEEDED, branch="next")
    cli("convert", "acme/tiny", out, "--revision", "next")
    assert hub.sent.keys() == listing(zoo.source("qwen3")).keys()
    assert_same(logits(load(out)), logits(load(zoo.source("qwen3"))))
    assert json.loads((out / "diffattn.json").read_text())["source"] == {"repo_id": "acme/tiny", "revision": commit}
    assert ModelCard.load(out / "README.md").data.base_model == "acme/tiny"


def test_an_id_stays_on_one_commit(zoo, hub):
    hub.add("acme/tiny", listing(zoo.source("llama")))
    checkpoint = open_model("acme/tiny")
    hub.add("acme/tiny", listing(zoo.source("phi3")))
    assert "model.layers.0.self_attn.q_proj.weight" in checkpoint.tensors


def test_dry_run_and_inspect_leave_the_weights_on_the_hub(zoo, hub, out):
    hub.add("acme/tiny", listing(zoo.source("llama")))
    summary = diffattn.convert("acme/tiny", out, dry_run=True).summary
    assert hub.sent["model.safetensors"] < 100_000 < summary.disk_bytes / 5
    assert not out.exists()
    assert summary == diffattn.convert(zoo.source("llama"), out).summary
    hub.add("acme/tuned", listing(zoo.perturbed()))
    assert diffattn.inspect("acme/tuned") == diffattn.inspect(zoo.perturbed())


def test_a_cached_model_converts_offline(zoo, hub, out, monkeypatch):
    hub.add("acme/tiny", listing(zoo.source("llama")))
    assert "licence" not in cli("convert", "acme/tiny", out)
    before = listing(out)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "may lack the licence" in cli("convert", "acme/tiny", out, "--overwrite")
    assert listing(out) == before
    assert "could not be downloaded" in cli_error("convert", "acme/other", out, "--overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["acme/absent"], "Check the spelling"),
        (["acme/gated"], "Accept its terms"),
        (["acme/gguf"], "GGUF"),
        (["acme/gguf", "--revision", "v9"], "no revision 'v9'"),
    ],
)
def test_a_repo_that_cannot_be_used_says_what_to_do(zoo, hub, out, arguments, message):
    hub.add("acme/gated", listing(zoo.source("llama")))
    hub.gated.add("acme/gated")
    hub.add("acme/gguf", {"model.gguf": b"GGUF"})
    assert message in cli_error("convert", arguments[0], out, *arguments[1:])
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("status", "message"), [(429, "rate limit"), (403, "does not let you read acme/tiny: refused")]
)
def test_a_refusal_by_the_hub_is_not_taken_for_a_lack_of_weights(zoo, hub, out, monkeypatch, status, message):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.add("acme/tiny", listing(zoo.source("llama")))
    hub.faults.append(("/api/models/", status, 99))
    assert message in cli_error("convert", "acme/tiny", out)
