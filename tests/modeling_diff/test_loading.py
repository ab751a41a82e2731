"""Loading with and without the package, beside Transformers' own `diffllama`."""

import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import diffattn
from tests.support import tiny
from tests.support.processes import run_python
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import assert_differs, assert_same

LOAD_REMOTELY = """
    import sys, pathlib, torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    ids, found = load_file("ids.safetensors")["ids"], {}
    for folder in sys.argv[1:]:
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, attn_implementation="eager")
        assert type(model).__module__.startswith("transformers_modules."), type(model)
        state = model.state_dict()
        for name, stored in load_file(pathlib.Path(folder, "model.safetensors")).items():
            assert "expert" in name or "moe" in name or torch.equal(state[name], stored), name
        found[folder] = model(ids).logits.detach()
    save_file(found, "logits.safetensors")
"""


def remote_logits(folders, tmp_path):
    save_file({"ids": token_ids()}, tmp_path / "ids.safetensors")
    run_python(LOAD_REMOTELY, tmp_path, *folders)
    found = load_file(tmp_path / "logits.safetensors")
    return [found[str(folder)] for folder in folders]


@pytest.mark.sweep
def test_every_family_and_variant_loads_by_remote_code(zoo, tmp_path):
    """As converted, and as saved again."""
    folders = [zoo.perturbed(*case) for case in tiny.ALL]
    copies = [tmp_path / family for family, _ in tiny.SOME]
    for case, copy in zip(tiny.SOME, copies, strict=True):
        load(zoo.perturbed(*case)).save_pretrained(copy)
    for (family, variant), found in zip(tiny.ALL + tiny.SOME, remote_logits(folders + copies, tmp_path), strict=True):
        assert_same(found, logits(load(zoo.perturbed(family, variant))), name=f"{family} {variant}")
        assert_differs(found, logits(load(zoo.source(family))))


@pytest.mark.slow
@pytest.mark.sweep
def test_saved_copies_stand_alone_under_any_folder_name(zoo, tmp_path):
    original = shutil.copytree(zoo.perturbed(), tmp_path / "original")
    folders = [tmp_path / name for name in ("my model (v1.5)", "1-größe.模型", "class")]
    load(original).save_pretrained(folders[0])
    get_peft_model(load(original), LoraConfig()).merge_and_unload().save_pretrained(folders[1])
    Trainer(load(original), TrainingArguments(tmp_path / "run", use_cpu=True)).save_model(folders[2])
    shutil.rmtree(original)
    for found in remote_logits(folders, tmp_path):
        assert_same(found, logits(load(zoo.perturbed())))


@pytest.mark.slow
def test_without_the_package(zoo, tmp_path):
    """One process, since each takes seconds to start. The order matters: MoE first, as a stock model hides faults."""
    code = """
        import shutil, sys, pytest, torch, transformers as t
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
        assert get_checkpoint_conversion_mapping("mixtral")
        moe, llama = sys.argv[1:]
        with pytest.raises(ValueError, match="trust_remote_code"):
            t.AutoModelForCausalLM.from_pretrained(llama, trust_remote_code=False)

        patterns = vars(t.conversion_mapping).pop("_MODEL_TO_CONVERSION_PATTERN")  # as a later version might
        model, report = t.AutoModelForCausalLM.from_pretrained(moe, trust_remote_code=True, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        t.conversion_mapping._MODEL_TO_CONVERSION_PATTERN = patterns
        stock = t.MixtralForCausalLM(t.MixtralConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=8))
        assert model.config._experts_implementation == stock.config._experts_implementation != "eager"

        classifier = t.AutoModelForSequenceClassification.from_pretrained(llama, trust_remote_code=True)
        assert hasattr(classifier.model.layers[0].self_attn, "twin")
        model = t.AutoModelForCausalLM.from_pretrained(shutil.copytree(llama, "first"), trust_remote_code=True)
        model.save_pretrained("second")
        shutil.rmtree("first")
        again = t.AutoModelForCausalLM.from_pretrained("second", trust_remote_code=True)
        ids = torch.tensor([[5, 6, 7]])
        assert torch.equal(again(ids).logits, model(ids).logits)

        del sys.modules["diffattn"]
        import diffattn
        for trust in (True, False):
            model = t.AutoModelForCausalLM.from_pretrained(llama, trust_remote_code=trust)
            assert type(model) is diffattn.DiffLlamaForCausalLM
        assert type(t.AutoModelForSequenceClassification.from_pretrained(llama).model) is diffattn.DiffLlamaModel
    """
    run_python(code, tmp_path, zoo.perturbed("mixtral"), zoo.perturbed())
    assert json.loads((tmp_path / "second/config.json").read_text())["architectures"] == ["DiffAttnLlamaForCausalLM"]


@pytest.mark.slow
@pytest.mark.sweep
def test_two_ranks_load_the_remote_code_at_once(zoo, tmp_path):
    code = """
        import sys, torch, torch.distributed as dist
        from transformers import AutoModelForCausalLM
        dist.init_process_group("gloo")
        dist.barrier()
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
        print("loaded", type(model).__name__)
    """
    assert run_python(code, tmp_path, zoo.perturbed(), ranks=2).count("DiffLlamaForCausalLM") == 2


def test_the_modeling_files_import_only_what_transformers_brings():
    for path in Path(diffattn.modeling_diff.__file__).parent.rglob("*.py"):
        assert path.parent.name == "modeling_diff"
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.level == 0):
                name = getattr(node, "module", None) or node.names[0].name
                assert name.partition(".")[0] in {"torch", "transformers", *sys.stdlib_module_names}, path


def test_the_built_in_diffllama_still_works(zoo, tmp_path):
    config = AutoConfig.for_model("diffllama", **tiny.settings("llama", num_attention_heads=4, num_key_value_heads=2))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert type(load(tmp_path)) is transformers.DiffLlamaForCausalLM
    assert logits(load(tmp_path)).isfinite().all()
    assert type(load(zoo.converted())) is diffattn.DiffLlamaForCausalLM is not transformers.DiffLlamaForCausalLM


def test_the_listed_architecture_is_not_a_name_in_transformers(zoo, tmp_path):
    load(zoo.converted()).save_pretrained(tmp_path)
    for folder in (zoo.converted(), tmp_path):
        (name,) = AutoConfig.from_pretrained(folder).architectures
        assert not hasattr(transformers, name)
        assert getattr(diffattn, name) is diffattn.DiffLlamaForCausalLM


def test_a_plain_checkpoint_does_not_load_with_a_random_second_group(zoo):
    with pytest.raises(ValueError, match="convert-to-diff"):
        diffattn.DiffLlamaForCausalLM.from_pretrained(zoo.source("llama"))


def test_a_config_can_be_made_from_the_sources(zoo):
    config = diffattn.DiffAttnLlamaConfig(**AutoConfig.from_pretrained(zoo.source("llama")).to_dict())
    assert config.model_type == "diffattn_llama"
    assert isinstance(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), diffattn.DiffLlamaForCausalLM)
