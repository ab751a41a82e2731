"""Every family in every command. What its line in the table rules out must be refused before any work."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import diffattn
from diffattn.core.families import Layout
from diffattn.data.packing import IGNORED
from diffattn.finetuning import objective, training
from diffattn.finetuning.sizing import count_trained
from diffattn.finetuning.token_rows import TokenRows
from diffattn.finetuning.trainable import make_trainable
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.modeling_diff import INSTALLED
from diffattn.runs.plan import Match
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from diffattn.weights.skeleton import build_skeleton
from tests.support import tiny
from tests.support.cases import every_family, usual_variant
from tests.support.configs import IMAGE, IMAGE_START
from tests.support.processes import cli, cli_error, run_python
from tests.support.runs import changed, last_step, weights
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, GRADIENT, assert_differs, assert_same

NO_TEMPERATURE = {"nanochat", "llama4", "llama4_text"}  # their query norms have no weights


@pytest.fixture
def perturbed(zoo, family):
    return zoo.perturbed(family, usual_variant(family))


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Returns the output, and the logits of the model as it was in training."""
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "{n}?", "completion": "{n}!"}}\n' for n in range(9)))
    built, real = [], training._build_trainer
    monkeypatch.setattr(training, "_build_trainer", lambda *args: built.append(real(*args)) or built[-1])

    def run(model, recipe, **settings):
        short = {"max_steps": 1, "seq_len": 48, "batch_size": 1, "held_out_examples": 0, "lr": 0.02}
        result = diffattn.finetune(
            model, tmp_path / recipe, data=tmp_path / "rows.jsonl", recipe=recipe, **short | settings
        )
        live = built[-1].model
        return result.output, logits((live.get_base_model() if isinstance(live, PeftModel) else live).eval())

    return run


@every_family
def test_conversion_verifies_itself_and_keeps_every_tensor_under_its_name(zoo, family, out):
    assert diffattn.convert(zoo.source(family), out, variant=usual_variant(family)).logit_difference < 1e-4
    before, after = weights(zoo.source(family)), weights(out)
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    assert all(".twin." in name or ".diff_mix." in name for name in after.keys() - before.keys())
    assert {layer.distance for layer in diffattn.inspect(out).layers} == {0}
    if not FAMILIES[family].splits_keys:
        assert "Use shared, v2 or grouped" in cli_error(
            "convert", zoo.source(family), out, "--variant", "split", "--overwrite"
        )


@every_family
@pytest.mark.slow
def test_a_loaded_model_converts_in_place_and_saves_what_the_command_writes(zoo, family, out):
    model, variant = load(zoo.source(family)), usual_variant(family)
    expected, tensors = logits(model), dict(model.named_parameters())
    assert diffattn.convert_model(model, variant=variant) is model
    written = zoo.converted(family, variant)
    assert type(model) is type(load(written)) and all(model.get_parameter(n) is p for n, p in tensors.items())
    assert_same(logits(model), expected)
    model.save_pretrained(out)
    assert weights(out).keys() == weights(written).keys() and not changed(out, written)
    assert (out / "modeling_diff.py").read_text() == (written / "modeling_diff.py").read_text()
    assert load(out).config.to_dict() | {"_name_or_path": ""} == load(written).config.to_dict() | {"_name_or_path": ""}
    model.load_state_dict(load(zoo.perturbed(family, variant)).state_dict())
    assert_same(logits(model), logits(load(zoo.perturbed(family, variant))), EXACT)
    assert_differs(logits(model), expected)


@every_family
def test_our_loss_and_its_gradients_equal_the_models_own(zoo, monkeypatch, family, perturbed):
    monkeypatch.setattr(objective, "CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    rows, real = [], objective.finish_logits
    monkeypatch.setattr(objective, "finish_logits", lambda config, x: rows.append(len(x)) or real(config, x))
    plain, chunked, teacher, ids = load(perturbed), load(perturbed), load(zoo.source(family)), token_ids()
    labels = ids.masked_fill(ids % 3 == 0, IGNORED)
    kept = labels[:, 1:] != IGNORED
    output = plain(ids, labels=labels)
    student, wanted = (x[:, :-1][kept].log_softmax(-1) for x in (output.logits, logits(teacher, ids)))
    expected = output.loss * kept.sum() + 0.7 * (wanted.exp() * (wanted - student)).sum()

    batch = {"input_ids": ids, "position_ids": torch.arange(14).expand(2, -1), "labels": labels}
    assert_same(objective.summed_loss(chunked, batch), output.loss * kept.sum())
    taught = objective.Teacher(objective.final_states(teacher, batch).detach(), teacher.get_output_embeddings())
    found = objective.summed_loss(chunked, batch, teacher=taught, kl_weight=0.7)
    assert torch.equal(logits(chunked, ids), logits(plain, ids))  # the model is left as it was
    assert_same(found, expected)
    assert max(rows) == 4 < kept.sum()
    for loss in (found, expected):
        (0.3 * loss).backward()
    for (name, parameter), other in zip(chunked.named_parameters(), plain.parameters(), strict=True):
        if other.grad is not None and other.grad.abs().max() > 1e-5:
            assert_same(parameter.grad, other.grad, GRADIENT, name)


@every_family
def test_examples_are_packed_only_if_they_cannot_see_each_other(family, perturbed, out):
    model, ids = load(perturbed), token_ids()
    positions = torch.cat([torch.arange(6), torch.arange(8)]).expand(2, -1)
    packed, alone = logits(model, ids, position_ids=positions, use_cache=False)[:, 6:], logits(model, ids[:, 6:])
    if family != "gpt_oss":  # where it depends on the version of Transformers
        (assert_same if FAMILIES[family].packs else assert_differs)(packed, alone)
    planned = diffattn.finetune(perturbed, out, dry_run=True, max_steps=1, held_out_examples=0)
    assert planned.recipe["pack"] == FAMILIES[family].packs
    if not FAMILIES[family].packs:
        assert "see each other" in cli_error("finetune", perturbed, out, "--set", "pack=true")


@every_family
@pytest.mark.slow
def test_the_foreseen_number_of_lora_parameters_is_pefts(perturbed):
    checkpoint, counts = open_model(perturbed), set()
    for recipe, match in ((Recipe(), None), (Recipe(token_rows=[2, 3]), None), (Recipe(), Match(54_321, frozenset()))):
        model = make_trainable(build_skeleton(checkpoint.config), checkpoint, recipe, match)
        if recipe.token_rows:
            TokenRows(checkpoint, recipe, None).attach(model)
        built, _ = model.get_nb_trainable_parameters()
        assert count_trained(checkpoint, recipe, match) == built
        counts.add(built)
    assert len(counts) == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_training_in_full_merges_fused_tensors(perturbed, train):
    test_the_merged_output_is_the_trained_model(perturbed, train, "full")


@every_family
@pytest.mark.parametrize("recipe", ["lora", pytest.param("full", marks=pytest.mark.sweep)])
def test_the_merged_output_is_the_trained_model(perturbed, train, recipe):
    tuned, live = train(perturbed, recipe, gradient_checkpointing=True)
    moved = changed(tuned, perturbed)
    assert {name for name in weights(tuned) if ".twin." in name and "bias" not in name} <= moved
    assert not [name for name in moved if "vis" in name or "projector" in name]
    assert_same(logits(load(tuned)), live)
    assert_differs(live, logits(load(perturbed)))
    assert not [name for name in moved if "indexer" in name]


@every_family
def test_temperatures_merge_into_the_queries(zoo, family, train):
    if family in NO_TEMPERATURE:
        with pytest.raises(diffattn.SettingsError, match="has no weight"):
            train(zoo.source(family), "temperature")
        return
    tuned, live = train(zoo.source(family), "temperature", lr=0.5)
    layers = len(open_model(tuned).layout.attending)
    assert last_step(tuned)["trained_parameters"] in (layers, 8 * layers, 9 * layers)
    assert_same(logits(load(tuned)), live)
    assert_differs(live, logits(load(zoo.source(family))))


@every_family
def test_an_export_is_exact_or_refused(zoo, family, perturbed, out):
    if not FAMILIES[family].folds:
        assert "cannot be folded" in cli_error("export", perturbed, out, "--to", "stock") and not out.exists()
        return
    diffattn.export(perturbed, out, to="stock")
    assert type(load(out)).__module__.startswith("transformers.")
    assert_same(logits(load(out)), logits(load(perturbed)))
    assert_differs(logits(load(out)), logits(load(zoo.source(family))))


@every_family
@pytest.mark.sweep
def test_evaluate_measures_it_beside_its_source(tmp_path, family, out):
    plain = tiny.save(tiny.random_model(family, max_position_embeddings=512), tmp_path / "source")
    perturbed = tiny.perturb(diffattn.convert(plain, tmp_path / "ours", variant=usual_variant(family)).output)
    options = {"tasks": "perplexity,needles,attention,outliers", "lengths": [500], "samples": 1}
    outcomes = diffattn.evaluate([plain, perturbed], out, **options).results["outcomes"]
    source, ours, ablated, *_ = outcomes.values()
    assert source["perplexity"]["scores"] != ours["perplexity"]["scores"] != ablated["perplexity"]["scores"]
    assert bool(ours["attention"]["scores"] and source["attention"]["scores"]) != FAMILIES[family].reads_mask


@pytest.mark.sweep
@pytest.mark.families
def test_each_loads_and_saves_without_the_package(zoo, tmp_path):
    folders = {name: zoo.perturbed(name, usual_variant(name)) for name in INSTALLED}
    save_file({"ids": token_ids()}, tmp_path / "ids.safetensors")
    code = """
        import sys, transformers as t
        from safetensors.torch import load_file, save_file
        ids, found = load_file("ids.safetensors")["ids"], {}
        for folder in sys.argv[1:]:
            wraps = "text_config" in open(folder + "/config.json").read()
            auto = t.AutoModelForImageTextToText if wraps else t.AutoModelForCausalLM
            options = {"trust_remote_code": True, "attn_implementation": "eager"}
            auto.from_pretrained(folder, **options).save_pretrained(f"again{len(found)}")
            model, report = auto.from_pretrained(f"again{len(found)}", output_loading_info=True, **options)
            assert type(model).__module__.startswith("transformers_modules.") and not any(report.values()), report
            found[folder] = model(ids).logits.detach()
        save_file(found, "logits.safetensors")
    """
    run_python(code, tmp_path, *folders.values())
    found = load_file(tmp_path / "logits.safetensors")
    for name, folder in folders.items():
        assert_same(found[str(folder)], logits(load(folder)), name=name)
        assert_differs(found[str(folder)], logits(load(zoo.source(name))))


def with_image(family, seed=0):
    """A prompt with an image of four tokens."""
    ids, noise = token_ids(1), torch.Generator().manual_seed(seed)
    ids[0, 2:7] = torch.tensor([IMAGE_START] + [IMAGE] * 4)
    if family.startswith("qwen"):
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": (ids == IMAGE).int()}
        return {"ids": ids, "pixel_values": torch.randn(16, 24, generator=noise), **grid}
    if family == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        return {"ids": ids, "pixel_values": torch.rand(1, 16, 12, generator=noise), "image_position_ids": places}
    side = 16 if family == "llama4" else 8
    others = {"mistral3": {"image_sizes": torch.tensor([[8, 8]])}, "gemma3": {"token_type_ids": (ids == IMAGE).int()}}
    return {"ids": ids, "pixel_values": torch.randn(1, 3, side, side, generator=noise), **others.get(family, {})}


@pytest.mark.parametrize("family", [case for case in every_family.args[1] if FAMILIES[case.values[0]].images])
def test_a_wrapper_still_sees_images(zoo, family, perturbed):
    expected, converted = (
        logits(load(zoo.source(family)), **with_image(family)),
        load(zoo.converted(family, usual_variant(family))),
    )
    assert_same(logits(converted, **with_image(family)), expected)
    assert_differs(logits(converted, **with_image(family, seed=1))[:, 7:], expected[:, 7:], 1e-3)
    assert_differs(logits(load(perturbed), **with_image(family)), expected)
    assert all(Layout(converted).in_language_model(name) for name in converted.state_dict() if ".twin." in name)


def test_the_command_lists_what_each_family_supports():
    rows = {line.split()[0]: line.split()[1:] for line in cli("families").splitlines() if line.strip()}
    assert FAMILIES.keys() <= rows.keys() and len(FAMILIES) >= 60
    assert rows["llama"] == ["all", "yes", "yes", "no"]
    assert rows["deepseek_v3"][:4] == ["shared,", "v2,", "grouped", "no"]


def test_llama_4_does_not_pack_rows_that_reach_its_scale_by_place(tmp_path, out):
    source = tiny.save(tiny.random_model("llama4_text", attn_temperature_tuning=True, floor_scale=200), tmp_path / "a")
    for seq_len, packs in ((199, True), (200, False)):
        options = {"data": [{"text": "a b"}] * 4, "seq_len": seq_len, "dry_run": True}
        assert diffattn.finetune(source, out, **options).recipe["pack"] == packs
