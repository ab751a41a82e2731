"""The `convert` and `inspect` commands, and the verification that guards them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache, PreTrainedModel

import diffattn
from diffattn.conversion import conversion, inspection
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.weights import streaming
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import StoredTensor
from tests.support import configs
from tests.support.configs import FIRST
from tests.support.processes import cli, cli_error
from tests.support.tiny import edit_json, edit_weights, load, logits, token_ids
from tests.support.tolerances import assert_same


def test_the_command_prints_difference_parameters_and_cache(source, out):
    printed = " ".join(cli("convert", source, out).split())
    added = 3 * (73 * (144 + 48) + 2 * 9)
    assert "logit difference 0 at most" in printed
    assert f"added parameters {added:,}" in printed
    assert f"cache per token {3 * 3 * 48 * 4:,} bytes (1.50×" in printed


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_stated_costs_are_the_measured_ones(source, out, variant):
    summary = diffattn.convert(source, out, variant=variant, layers=[1, 2]).summary
    model, cache = load(out), DynamicCache()
    logits(model, token_ids(1, 1), past_key_values=cache)
    assert summary.cache_bytes_per_token == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert summary.parameters == model.num_parameters()
    assert summary.added_parameters == model.num_parameters() - load(source).num_parameters()
    assert summary.disk_bytes == pytest.approx((out / "model.safetensors").stat().st_size, rel=0.02)


def test_no_model_is_loaded_and_no_tensor_read_to_write_the_output(source, out, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)
    monkeypatch.setattr(StoredTensor, "load", None)
    assert "Would write" in cli("convert", source, out, "--dry-run")
    assert not out.exists()
    assert "not verified" in cli("convert", source, out, "--no-verify")


@pytest.mark.parametrize("family", FIRST)
def test_a_streamed_run_equals_a_whole_one_and_holds_one_layer(zoo, family, monkeypatch):
    resident = []

    def load_into(model, *args, real=streaming.load_into):
        resident.append(sum(parameter.numel() for parameter in model.parameters() if not parameter.is_meta))
        real(model, *args)

    monkeypatch.setattr(streaming, "load_into", load_into)
    checkpoint, ids = open_model(zoo.perturbed(family, "paper")), token_ids(1)
    trace = streaming.run_streamed(checkpoint.config, checkpoint.tensors, {"input_ids": ids})
    assert_same(trace.logits, logits(load(zoo.perturbed(family, "paper")), ids)[0])
    assert resident == [0] * 6


LAYER = "model.layers.1.self_attn."
FAULTS = {
    "a wrong second group": lambda f: edit_weights(f, lambda t: t[LAYER + "twin.k_proj.weight"].mul_(1.05)),
    "a zeroed bias": lambda f: edit_weights(f, lambda t: t[LAYER + "twin.q_proj.bias"].zero_()),
    "a missing bias": lambda f: edit_weights(f, lambda t: t.pop(LAYER + "twin.q_proj.bias")),
    "biases turned off": lambda f: edit_json(f / "config.json", attention_bias=False),
    "another RoPE base": lambda f: edit_json(f / "config.json", **configs.rope(rope_theta=51.0)),
    "a NaN": lambda f: edit_weights(f, lambda t: t[LAYER + "diff_mix.g"].fill_(torch.nan)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verification_catches(source, out, monkeypatch, fault):
    def write_wrongly(folder, *arguments, real=conversion.write_model):
        real(folder, *arguments)
        FAULTS[fault](folder)

    monkeypatch.setattr(conversion, "write_model", write_wrongly)
    message = cli_error("convert", source, out)
    assert "differs from its input" in message or "is missing" in message
    assert list(out.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    "flags",
    [
        *(["--layers", layers] for layers in ("3", "2-1", "-1", "", "a", "0-999999999")),
        *(["--lambda-init", value] for value in ("0", "1", "nan", "0,5")),
        ["--variant", "v2", "--lambda-init", "0.5"],
        ["--variant", "other"],
    ],
)
def test_a_bad_flag_is_named(source, out, flags):
    assert flags[-2] in cli_error("convert", source, out, *flags)
    assert not out.exists()


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_inspect_shows_lambda_and_how_far_the_groups_moved(zoo, family, monkeypatch):
    assert [(x.lambda_mean, x.distance) for x in diffattn.inspect(zoo.converted(family)).layers] == [(0.5, 0.0)] * 3
    tensors, before = (
        load_file(folder / "model.safetensors") for folder in (zoo.perturbed(family), zoo.converted(family))
    )
    w2, w1 = (torch.cat([t[f"{LAYER}twin.{p}_proj.weight"] for p in "qk"]) for t in (tensors, before))
    g, distance = tensors[LAYER + "diff_mix.g"], ((w2 - w1).norm() / w1.norm()).item()
    layer = json.loads(cli("inspect", zoo.perturbed(family), "--json"))["layers"][1]
    assert layer == pytest.approx({"layer": 1, "lambda_mean": (g / (1 + g)).mean().item(), "distance": distance})
    monkeypatch.setattr(inspection, "_SAMPLE_BYTES", 5000)
    assert diffattn.inspect(zoo.perturbed(family)).layers[1].distance == pytest.approx(distance, rel=0.1)


def test_inspect_on_v2_on_a_plain_model_and_on_a_later_format(zoo, source, out):
    assert "by token" in cli("inspect", zoo.perturbed("llama", "v2"))
    assert "plain attention" in cli("inspect", source)
    diffattn.convert(source, out)
    edit_json(out / "config.json", diff_format_version=2)
    assert "`diff_format_version`" in cli_error("inspect", out)


def test_the_causal_masks_in_an_old_file_are_no_parameters(zoo, out):
    shutil.copytree(zoo.source("gpt2"), out)
    edit_weights(out, lambda tensors: tensors.update({"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)}))
    assert diffattn.inspect(out).parameters == load(zoo.source("gpt2")).num_parameters()
