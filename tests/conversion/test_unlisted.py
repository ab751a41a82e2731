"""Families and wrappers that the table does not have."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_relative_imports

import diffattn
from diffattn.core.families import auto_class
from diffattn.modeling_diff import diff_families
from diffattn.weights.logits import finish_logits
from tests.support import tiny
from tests.support.configs import IMAGE, SQUARE, settings
from tests.support.processes import cli, cli_error, run_python
from tests.support.reference import naive
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import assert_differs, assert_same

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(12)]


@pytest.mark.parametrize("family", ["phi3", "gpt_neox", "olmo2", "qwen3_next", "deepseek_v2", "gpt2"])
def test_what_is_read_from_the_modules_agrees_with_the_table(zoo, monkeypatch, family):
    folder = zoo.perturbed(family, "shared")
    expected = logits(listed := load(folder))
    monkeypatch.delitem(diff_families.FAMILIES, family)
    # The class of an unlisted family is made with this, which only Transformers 5.17 needs.
    monkeypatch.setattr(type(listed.config), "has_no_defaults_at_init", True, raising=False)
    assert_same(logits(load(folder)), expected)
    assert_differs(expected, logits(load(zoo.source(family))))


def test_a_new_family_is_converted_trained_and_loaded_without_the_package(tmp_path, out):
    source = tiny.save(tiny.random_model("minimax"), tmp_path / "source")
    printed = cli("convert", source, out, "--no-verify")
    assert "The variant is shared" in printed and "always verified" in printed and "not verified" not in printed
    assert_same(logits(load(out)), expected := logits(load(source)))
    model = load(tiny.perturb(out))
    assert_same(logits(model), logits(naive(model)))
    assert_differs(logits(model), expected)
    assert "Use shared, v2 or grouped" in cli_error("convert", source, tmp_path / "split", "--variant", "split")
    tuned = diffattn.finetune(out, tmp_path / "tuned", data=ROWS, max_steps=3, lr=0.01)
    assert tuned.loss_after < tuned.loss_before and not tuned.recipe["pack"]
    code = f"""
        import transformers as t
        model = t.AutoModelForCausalLM.from_pretrained({str(out)!r}, trust_remote_code=True)
        print(type(model).__name__, type(model).__module__)
    """
    assert "DiffMiniMaxForCausalLM transformers_modules." in run_python(code, tmp_path)


def test_a_new_wrapper_takes_its_language_models_line_and_still_sees_images(tmp_path, out):
    text = settings("cohere2") | {"model_type": "cohere2"}
    config = AutoConfig.for_model(
        "idefics3", text_config=text, vision_config=SQUARE, scale_factor=2, image_token_id=IMAGE, pad_token_id=2
    )
    torch.manual_seed(0)
    source = tiny.save(auto_class(config).from_config(config), tmp_path / "source")
    assert diffattn.convert(source, out).summary.variant == "split"
    ids = token_ids(1).index_fill(1, torch.tensor([2]), IMAGE)
    one, other = ({"pixel_values": torch.randn(1, 1, 3, 8, 8)} for _ in range(2))
    assert_same(logits(load(out), ids, **one), expected := logits(load(source), ids, **one))
    assert_differs(logits(load(out), ids, **other), expected, 1e-4)
    assert_differs(logits(load(tiny.perturb(out)), ids, **one), expected, 1e-4)
    raw = torch.randn(3, tiny.VOCABULARY)  # this wrapper leaves out the scale that its language model has
    assert torch.equal(finish_logits(config, raw), raw)
    assert_same(finish_logits(config.text_config, raw), raw * text["logit_scale"])


@pytest.mark.parametrize(
    ("family", "reason"),
    [("mamba", "no attention layer"), ("bart", "is not causal"), ("stablelm", "does not take more queries")],
)
def test_a_refusal_says_what_does_not_fit(tmp_path, out, family, reason):
    if family == "stablelm":
        tiny.save(tiny.random_model(family), tmp_path / "source")
    else:
        (tmp_path / "source").mkdir()
        (tmp_path / "source/config.json").write_text(json.dumps({"model_type": family}))
    assert reason in cli_error("convert", tmp_path / "source", out) and not out.exists()


def test_an_older_transformers_is_told_in_one_sentence(zoo, tmp_path):
    entry = zoo.smallest_converted() / "modeling_diff.py"
    assert set(get_relative_imports(entry)) == {path.stem for path in entry.parent.glob("diff_*.py")}  # 5.6 needs that
    code = f"""
        import sys, transformers as t
        from transformers import AutoConfig
        sys.modules["transformers"].__version__ = "5.6.0"
        try:
            AutoConfig.from_pretrained({str(zoo.smallest_converted())!r}, trust_remote_code=True)
        except ImportError as error:
            print(error)
    """
    assert "This model needs Transformers 5.16 or later, and 5.6.0 is installed." in run_python(code, tmp_path)
