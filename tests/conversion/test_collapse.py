"""`collapse` gives a plain model where one map is enough, and keeps the layers where it is not."""

import json
import shutil

import pytest
import torch
import transformers

import diffattn
from diffattn.conversion.collapsing import fitting
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.weights import streaming
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import last_step, weights
from tests.support.tolerances import assert_same

SMALL = {"tokens": 512, "seq_len": 32}
FLAGS = ["--tokens", 512, "--seq-len", 32]


def moved(zoo, folder, family="llama", variant="split", by=0.03, far=None):
    """A conversion whose new tensors have moved a little, and those of layer `far` a lot."""
    generator = torch.Generator().manual_seed(0)

    def change(tensors):
        for name, tensor in sorted(tensors.items()):
            if (".twin." in name or ".diff_mix." in name) and "blend" not in name:
                size = 3 if f".{far}." in name and ".twin." in name else by
                tensor += size * max(tensor.std().nan_to_num(), 0.02) * torch.randn(tensor.shape, generator=generator)

    tiny.edit_weights(shutil.copytree(zoo.converted(family, variant), folder), change)
    return folder


def divergence(first, second, context=None):
    ids = tiny.token_ids(8, 32)
    with context or torch.no_grad():
        q = tiny.logits(second, ids).log_softmax(-1)
    p = tiny.logits(first, ids).log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def assert_collapses(zoo, tmp_path, family, variant):
    folder = moved(zoo, tmp_path / "model", family, variant)
    result = diffattn.collapse(folder, tmp_path / "out", all=True, **SMALL)
    model, plain, source = tiny.load(folder), tiny.load(result.output), tiny.load(zoo.source(family))
    assert type(plain) is type(source) and not list(result.output.glob("*.py"))
    assert {n: t.shape for n, t in weights(result.output).items()} == {
        n: t.shape for n, t in weights(zoo.source(family)).items()
    } or family == "gpt2"
    found = divergence(model, plain)
    assert found < (1 if variant == "v2" else 0.3) * divergence(model, source)
    return result, found


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_collapses_to_its_source_family(zoo, tmp_path, variant):
    result, found = assert_collapses(zoo, tmp_path, "llama", variant)
    assert found / 5 < result.kl < 5 * found and 0.8 < result.agreement <= 1 and result.kept == []
    assert result.after.parameters == result.before.parameters - result.before.added_parameters


@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo2", "phi3", "gpt2", "qwen3_5_text"])
def test_other_kinds_of_attention(zoo, tmp_path, family):
    assert_collapses(zoo, tmp_path, family, "split")


@pytest.mark.sweep
@pytest.mark.families
@pytest.mark.parametrize("name", diffattn.modeling_diff.modeling_diff.INSTALLED)
def test_every_family(zoo, tmp_path, name):
    assert_collapses(zoo, tmp_path, name, "split" if diffattn.core.families.FAMILIES[name].splits_keys else "shared")


@pytest.mark.slow
def test_the_fit_improves_on_the_formula(zoo, tmp_path, monkeypatch):
    folder = moved(zoo, tmp_path / "model", by=0.2)
    fitted = diffattn.collapse(folder, tmp_path / "fitted", all=True, tokens=2048, seq_len=32)
    monkeypatch.setattr(fitting, "_NEGLIGIBLE", 9)
    formula = diffattn.collapse(folder, tmp_path / "formula", all=True, tokens=2048, seq_len=32)
    assert fitted.kl < formula.kl and all(fitted.error_by_layer[n] < formula.error_by_layer[n] for n in range(3))


def test_a_fresh_conversion_collapses_to_its_source(zoo, out):
    result = diffattn.collapse(zoo.converted(), out, **SMALL)
    assert result.kl < 1e-6
    assert_same(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(zoo.source("llama"))))


@pytest.mark.parametrize("far", [0, 1])
@pytest.mark.slow
def test_a_layer_whose_second_map_works_is_kept(zoo, tmp_path, out, far):
    folder = moved(zoo, tmp_path / "model", far=far)
    printed = cli("collapse", folder, out, *FLAGS)
    assert tiny.load(out).config.diff_layers == last_step(out)["kept"] == [far] and "approximates" in printed
    assert divergence(tiny.load(folder), tiny.load(out)) < 0.01
    card = (out / "README.md").read_text()
    assert f"Layers {far} stay differential" in card and "approximation" in card and "parameters" in card
    assert "No layer collapses" in cli_error("collapse", out, tmp_path / "again", *FLAGS)
    assert diffattn.collapse(folder, tmp_path / "forced", all=True, **SMALL).kl > 0.01


def test_only_one_layer_is_in_memory_at_a_time(zoo, tmp_path, out, monkeypatch):
    held, real = [], streaming.load_into

    def load_into(model, *args):
        held.append(sum(not layer.mlp.up_proj.weight.is_meta for layer in model.model.layers))
        return real(model, *args)

    monkeypatch.setattr(streaming, "load_into", load_into)
    diffattn.collapse(moved(zoo, tmp_path / "model"), out, **SMALL)
    assert len(held) > 9 and max(held) == 0


@pytest.mark.slow
def test_on_the_users_data_it_gives_a_stock_model(zoo, tmp_path, out):
    (data := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"q": f"{n}?", "a": f"{n}!"}) + "\n" for n in range(40))
    )
    folder = moved(zoo, tmp_path / "model", variant="v2")
    assert "40 rows" in cli(
        "collapse", folder, out, "--data", data, "--columns", "prompt=q,completion=a", "--all", *FLAGS
    )
    assert type(tiny.load(out)) is transformers.LlamaForCausalLM
    assert not list(out.glob("*.py")) and "auto_map" not in (out / "config.json").read_text()


def test_refusals(zoo, tmp_path, out):
    (tmp_path / "a.txt").write_text("One.")
    for flags, message in (
        ([zoo.source("llama"), out], "no second map"),
        ([zoo.perturbed(), out, "--max-kl", -1], "--max-kl"),
        ([zoo.perturbed(), out, "--all", "--max-kl", 1], "Leave out --max-kl"),
        ([zoo.perturbed(), out, "--data", tmp_path / "a.txt"], "3 different examples"),
    ):
        assert message in cli_error("collapse", *flags) and not out.exists()


@pytest.mark.slow
def test_evaluate_scores_the_collapse_and_charts_what_needs_two_maps(zoo, tmp_path, out):
    models = [zoo.source("llama"), moved(zoo, tmp_path / "model", far=1)]
    results = diffattn.evaluate(models, out, tasks="perplexity", lengths=[64], samples=1, collapse=True).results
    by_layer = dict(results["collapsed"]["model, collapsed"]["error_by_layer"])
    assert by_layer[1] > 10 * max(by_layer[0], by_layer[2]) > 0
    assert len({means["perplexity.loss"] for means in results["means"].values()}) == 4
    assert "How much needs two maps" in (out / "report.html").read_text()
