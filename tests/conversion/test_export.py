"""Folding a trained model into a class that Transformers ships."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import diffattn
from diffattn.conversion import engines, exporting, folding
from diffattn.conversion.engines import engine_warnings
from diffattn.modeling_diff.diff_families import source_type
from diffattn.weights.model import with_text_setting
from tests.support import configs, tiny
from tests.support.configs import FIRST
from tests.support.processes import cli, cli_error, run_python
from tests.support.runs import weights
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import STORED, assert_differs, assert_same


def prepared(tmp_path, family="llama", changes=None, blend=1.0, dtype=torch.float32, **options):
    source = tiny.save(tiny.random_model(family, **changes or {}).to(dtype), tmp_path / "source")
    return tiny.perturb(diffattn.convert(source, tmp_path / "converted", verify=False, **options).output, blend)


@pytest.mark.slow
@pytest.mark.sweep
def test_every_exportable_family_matches_without_diffattn(zoo, tmp_path):
    cases = [(family, variant) for family in FIRST if family != "olmo2" for variant in ("split", "shared")]
    results = [diffattn.export(zoo.perturbed(*case), tmp_path / "-".join(case), to="stock") for case in cases]
    save_file({"ids": token_ids()}, tmp_path / "ids.safetensors")
    code = """
        import sys
        from safetensors.torch import load_file, save_file
        from transformers import AutoModelForCausalLM
        ids, found = load_file("ids.safetensors")["ids"], {}
        for folder in sys.argv[1:]:
            options = {"attn_implementation": "eager", "output_loading_info": True}
            model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
            assert not any(report.values()), report
            found[folder] = model(ids).logits.detach()
        save_file(found, "logits.safetensors")
    """
    run_python(code, tmp_path, *(result.output for result in results))
    found = load_file(tmp_path / "logits.safetensors")
    for (family, variant), result in zip(cases, results, strict=True):
        assert (found[str(result.output)] - logits(load(zoo.perturbed(family, variant)))).abs().max() < 1e-4
        assert_differs(found[str(result.output)], logits(load(zoo.source(family))))
        assert result.after.cache_bytes_per_token / result.before.plain_cache_bytes_per_token == 1 + (
            variant == "split"
        )
        assert not list(result.output.glob("*.py"))


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_plain_layers_get_heads_that_contribute_nothing(tmp_path, out, variant):
    model = prepared(tmp_path, variant=variant, layers="1")
    printed = cli("export", model, out, "--to", "stock")
    assert "cache per token" in printed and "parameters" in printed
    assert_same(logits(load(out)), logits(load(model)))


def test_qwen2_is_written_as_a_llama_where_it_can_be(zoo, tmp_path, out):
    model = prepared(tmp_path, "qwen2", {"use_sliding_window": False, "layer_types": None})
    (warning,) = diffattn.export(model, out, to="stock").warnings
    assert "--dtype float32" in warning
    assert type(load(out)) is transformers.LlamaForCausalLM
    assert_same(logits(load(out)), logits(load(model)))
    assert "Warning: llama.cpp" in cli("export", zoo.perturbed("qwen2"), tmp_path / "windowed", "--to", "stock")


@pytest.mark.parametrize(
    ("family", "depth", "warned"),
    [
        ("phi3", 32, True),
        ("granite", 40, True),
        ("gemma2", 46, False),
        ("mixtral", 32, False),
    ],
)
def test_engines_that_refuse_a_fold_are_named(family, depth, warned):
    assert bool(engine_warnings(transformers.AutoConfig.for_model(family, num_hidden_layers=depth))) == warned


@pytest.mark.parametrize("lambda_init", ["paper", 0.3])
@pytest.mark.slow
def test_the_paper_variant_equals_the_built_in_diffllama(tmp_path, out, lambda_init):
    model = prepared(tmp_path, variant="paper", lambda_init=lambda_init)
    diffattn.export(model, out, to="diffllama")
    assert type(load(out)) is transformers.DiffLlamaForCausalLM
    assert_same(logits(load(out)), logits(load(model)))
    assert_differs(logits(load(out)), logits(load(tmp_path / "source")))


LONGROPE = {
    "head_dim": 8,
    **configs.rope(
        rope_type="longrope", short_factor=[1.0] * 4, long_factor=[2.0] * 4, original_max_position_embeddings=64
    ),
}


@pytest.mark.parametrize(
    ("to", "options", "reason"),
    [
        ("stock", {"variant": "v2"}, "changes with each token"),
        ("stock", {"variant": "paper"}, "--to diffllama"),
        ("stock", {"family": "olmo2"}, "spans all heads"),
        ("stock", {"family": "phi3", "changes": LONGROPE}, "short_factor"),
        ("stock", {"changes": {"num_attention_heads": 24}}, "rejects 48 heads"),
        ("diffllama", {}, "paper variant"),
        ("diffllama", {"variant": "paper", "family": "qwen3"}, "takes a Llama"),
        ("diffllama", {"variant": "paper", "blend": 0.4}, "at 40%"),
        ("diffllama", {"variant": "paper", "layers": "0"}, "no plain layers"),
        ("diffllama", {"variant": "paper", "changes": {"mlp_bias": True}}, "mlp_bias"),
        ("gguf", {}, "--to must be"),
    ],
)
def test_a_fold_that_cannot_be_exact_is_refused(tmp_path, out, to, options, reason):
    assert reason in cli_error("export", prepared(tmp_path, **options), out, "--to", to)
    assert not out.exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_verifies_itself(tmp_path, out, monkeypatch, dtype):
    model = prepared(tmp_path, dtype=dtype)
    monkeypatch.setattr(folding, "_stock_factors", lambda *args, real=folding._stock_factors: real(*args) * 1.02)
    assert "differs from its input" in cli_error("export", model, out, "--to", "stock")
    assert not out.exists()


@pytest.mark.slow
def test_an_export_that_rounding_would_change_is_written_in_fp32_unless_a_dtype_is_given(tmp_path):
    mild = diffattn.export(prepared(tmp_path, dtype=torch.bfloat16), tmp_path / "mild", to="stock")
    assert mild.warnings == [] and 0 < mild.rounding_after < 0.01
    assert load(mild.output, dtype="auto").dtype == torch.bfloat16
    steep = diffattn.convert(tmp_path / "source", tmp_path / "steep", lambda_init=0.99).output
    asked = diffattn.export(steep, tmp_path / "asked", to="stock", dtype="bfloat16")
    assert asked.rounding_after > 10 * asked.rounding_before and "--dtype" in asked.warnings[0]
    usual = diffattn.export(steep, tmp_path / "usual", to="stock")
    assert_same(logits(load(usual.output, dtype="auto")), logits(load(steep)), STORED)
    assert_differs(logits(load(asked.output)), logits(load(steep)))


BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def with_router(tmp_path):
    """A bf16 model whose router has biases in fp32, which bf16 cannot tell apart."""
    model = prepared(tmp_path, "glm4_moe", dtype=torch.bfloat16)
    tiny.edit_weights(model, lambda found: found.update({BIAS: 32 + 0.03 * torch.arange(len(found[BIAS]))}))
    return model


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_routers_bias_keeps_its_dtype(with_router, out, dtype):
    diffattn.export(with_router, out, to="stock", dtype=dtype)
    before, after = weights(with_router), weights(out)
    assert torch.equal(after[BIAS], before[BIAS]) and not torch.equal(before[BIAS].half().float(), before[BIAS])
    assert {tensor.dtype for name, tensor in after.items() if "_proj" in name} == {getattr(torch, dtype or "bfloat16")}


def test_verification_sees_a_tensor_that_was_rounded_on_writing(with_router, out, monkeypatch):
    def rounding(folder, parent, config, tensors, record, real=exporting.write_model):
        real(folder, parent, config, tensors | {BIAS: tensors[BIAS].to(torch.bfloat16)}, record)

    monkeypatch.setattr(exporting, "write_model", rounding)
    assert "differs from its input" in cli_error("export", with_router, out, "--to", "stock")


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_a_layer_for_multi_token_prediction_is_folded_too(tmp_path, out, variant):
    """Transformers does not build it, so here it is a third layer that the config hides, and then shows."""
    whole = prepared(tmp_path, "glm4_moe", {"num_hidden_layers": 3}, variant=variant, layers="0,1")
    expected = logits(load(whole))
    tiny.edit_json(whole / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    diffattn.export(whole, out, to="stock")
    assert_differs(logits(load(out)), expected)
    tiny.edit_json(out / "config.json", num_hidden_layers=3)
    assert_same(logits(load(out)), expected)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma3"])
@pytest.mark.parametrize("is_27b", [False, True])
def test_a_gemmas_scale_is_the_one_that_llama_cpp_assumes(zoo, out, monkeypatch, family, is_27b):
    model = load(zoo.perturbed(family))
    before = model.config.get_text_config()
    if is_27b:  # which it tells by the depth
        monkeypatch.setitem(engines._GEMMA_27B_LAYERS, source_type(before), before.num_hidden_layers)
    exported = load(diffattn.export(zoo.perturbed(family), out, to="stock").output)
    after = exported.config.get_text_config()
    assumed = after.hidden_size // after.num_attention_heads if is_27b else after.head_dim
    assert after.query_pre_attn_scalar == assumed != before.query_pre_attn_scalar
    assert_same(logits(exported), logits(model))
    config = json.loads((out / "config.json").read_text())
    tiny.edit_json(
        out / "config.json", **with_text_setting(config, "query_pre_attn_scalar", before.query_pre_attn_scalar)
    )
    assert_differs(logits(load(out)), logits(model))
