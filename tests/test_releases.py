"""The configs of real releases go through the path that a user takes, with no flags."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING

import diffattn
from diffattn.conversion.conversion import plan_conversion
from diffattn.core.families import auto_class
from diffattn.devices.hardware import Hardware
from diffattn.finetuning import pace
from diffattn.finetuning.memory import estimate_memory
from diffattn.planning import defaults
from diffattn.planning.refusals import check_can_run
from diffattn.weights.computed import Computed
from diffattn.weights.dequantizing import quantization_of
from diffattn.weights.model import config_from_dict
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from diffattn.weights.tensors import ComputedTensor
from diffattn_settings.commands import Converting
from tests.support import tiny
from tests.support.processes import cli_error
from tests.support.quantizing import quantize
from tests.support.releases import DEEPSEEK_V4, RELEASES, shrunk
from tests.support.runs import whole_recipe
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

pytestmark = pytest.mark.slow

H100 = Hardware("cuda", "H100", int(85e9), True)
WEIGHT = torch.tensor(0.02, dtype=torch.bfloat16)
WITHOUT_OWN_KEYS = ("DeepSeek", "GLM", "Kimi", "Gemma")
WITHOUT_FLASH = ("DeepSeek", "GLM", "Kimi", "Gemma", "MiMo", "gpt-oss", "SmolVLM", "Llama-4")


def releases(*quick):
    return pytest.mark.parametrize(
        "name",
        [
            pytest.param(name, marks=[pytest.mark.families, *[pytest.mark.sweep] * (name not in quick)])
            for name, raw in RELEASES.items()
            if raw["model_type"] in CONFIG_MAPPING
        ],
    )


def plan_at_full_size(raw, folder, monkeypatch):
    """The variant, and the backend on a CPU and on an H100 without and with flash-attn."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    monkeypatch.setattr("diffattn.weights.opening._has_own_head", lambda model: False)
    source = open_model(folder)
    shapes = {name: tensor.shape for name, tensor in source.layout.model.state_dict().items()}
    tensors = {name: ComputedTensor.holding(WEIGHT.expand(shape)) for name, shape in shapes.items()}
    source = Computed.of(source, source.raw_config, tensors)
    model = plan_conversion(source, Converting()).converted
    monkeypatch.setattr(defaults, "lora_lr", lambda model: 1e-4)
    backends = []
    for hardware, has_flash in ((Hardware.detect(), False), (H100, False), (H100, True)):
        monkeypatch.setattr(pace, "is_flash_attn_2_available", lambda found=has_flash: found)
        recipe = whole_recipe(Recipe(), model, hardware, generated=False)
        check_can_run(recipe, model, hardware)
        backends.append(recipe.attn_implementation)
    assert estimate_memory(model, recipe, H100).peak > 2 * source.layout.model.num_parameters()
    return model.variant, backends


def take_through(raw, tmp_path):
    """Shrink a release, and convert, train, export and score it."""
    small = config_from_dict(shrunk(config_from_dict(raw)))
    torch.manual_seed(0)
    source = plain = tiny.save(auto_class(small).from_config(small), tmp_path / "plain")
    if (quantization := quantization_of(raw)) and quantization["quant_method"] != "mxfp4":
        source = quantize(plain, tmp_path / "release", quantization)
    rows = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(12)]
    brief = {"max_steps": 1, "batch_size": 1, "tasks": "perplexity", "lengths": [32], "samples": 1, "ablation": False}
    result = diffattn.retrofit(source, tmp_path / "run", data=rows, lr=0.01, **brief)
    expected = logits(load(plain))
    assert_same(logits(load(tmp_path / "run/converted")), expected)
    assert_differs(tuned := logits(load(result.model.output)), expected, 1e-4)
    assert result.results["means"]["retrofit"]["held_out.loss"] > 0
    if open_model(plain).layout.family.folds:
        exported = diffattn.export(result.model.output, tmp_path / "stock", to="stock", dtype="float32").output
        assert_same(logits(load(exported)), tuned)
    else:
        assert "cannot be folded" in cli_error("export", result.model.output, tmp_path / "stock", "--to", "stock")


@releases("Qwen3-32B-FP8", "Gemma-4-26B-A4B")
def test_planned_at_full_size(name, tmp_path, monkeypatch):
    variant, backends = plan_at_full_size(RELEASES[name], tmp_path, monkeypatch)
    assert variant == ("shared" if name.startswith(WITHOUT_OWN_KEYS) else "split")
    assert not any("flash" in backend for backend in backends[:2])
    assert ("flash" in backends[2]) != name.startswith(WITHOUT_FLASH)


@releases("Gemma-4-E2B")
def test_shrunk_and_taken_through(name, tmp_path):
    take_through(RELEASES[name], tmp_path)


@pytest.mark.skipif("deepseek_v4" not in CONFIG_MAPPING, reason="this version of Transformers lacks the family")
def test_deepseek_v4_is_refused_from_its_config_with_the_reason(tmp_path, out):
    (tmp_path / "v4").mkdir()
    (tmp_path / "v4/config.json").write_text(json.dumps(DEEPSEEK_V4))
    assert "its heads do not end in one projection" in cli_error("convert", tmp_path / "v4", out)
