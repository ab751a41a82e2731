"""Each decision has one place, and tools can find the package's modules."""

import ast
import inspect
import pickle
import pkgutil
import re
from dataclasses import KW_ONLY
from functools import reduce
from unittest import mock

import pytest
import transformers
import typer
from typer.testing import CliRunner

import diffattn
from diffattn.core import compat
from diffattn.core.interface import takes
from diffattn_cli.flags import command
from diffattn_settings.commands import Inspect
from diffattn_settings.declaring import declared, setting
from tests.support.processes import ROOT, cli_error
from tests.support.tiny import load

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("diffattn*", "benchmarks", "examples")
    for path in ROOT.glob(f"{folder}/**/*.py")
    if "modeling_diff" not in path.parts
}


def test_only_the_families_description_knows_their_layout():
    layout = re.compile(r"self_attn|model\.layers|o_proj|qkv_proj|lm_head|embed_tokens")
    assert [name for name, text in SOURCES.items() if layout.search(text)] == []
    assert layout.search((ROOT / "diffattn/modeling_diff/diff_families.py").read_text())


LAYERS = (
    "modeling_diff errors version core devices weights runs data inference hub_configs conversion finetuning evaluation"
)
LAYERS = [*LAYERS.split(), "planning", "commands", "serving"]


def test_imports_point_up_the_layout():
    imports = {
        (name.split("/")[1].removesuffix(".py"), module)
        for name, text in SOURCES.items()
        if name.startswith("diffattn/") and name != "diffattn/__init__.py"
        for module in re.findall(r"^ *from diffattn\.([\w.]+) import", text, re.MULTILINE)
    }
    assert ("commands", "runs.store") in imports
    assert [pair for pair in imports if LAYERS.index(pair[1].split(".")[0]) > LAYERS.index(pair[0])] == []
    stages = {"conversion", "finetuning", "evaluation"}
    across = {(own, module) for own, module in imports if own in stages and module.split(".")[0] in stages - {own}}
    assert {(own, module.rpartition(".")[0]) for own, module in across} == {("evaluation", "conversion.collapsing")}


def test_only_the_migration_knows_earlier_formats_and_the_product_mocks_nothing():
    product = {name: text for name, text in SOURCES.items() if name.startswith("diffattn")}
    knowing = {name for name, text in product.items() if re.search(r"formats?[ _][1-4]\b|93e83dc", text, re.IGNORECASE)}
    assert knowing == {"diffattn/runs/migration.py", "diffattn/planning/migration/plans.py"}
    assert [name for name, text in product.items() if "unittest" in text] == []


USING_PRIVATE_NAMES = ["diffattn/core/compat.py", "diffattn_vllm/__init__.py"]  # which may not import the former


def test_only_one_module_uses_private_names_of_the_libraries():
    trees = {name: list(ast.walk(ast.parse(text))) for name, text in SOURCES.items() if name.startswith("diffattn")}
    ours = {"_model_classes"} | {
        node.name for nodes in trees.values() for node in nodes if hasattr(node, "decorator_list")
    }
    ours -= set(dir(transformers.Trainer))

    def is_private(node):
        if isinstance(node, ast.FunctionDef):
            return (
                re.match("_[a-z]", node.name)
                and hasattr(transformers.Trainer, node.name)
                and node.args.args[0].arg == "self"
            )
        return (
            isinstance(node, ast.Attribute)
            and re.match("_[a-z]", node.attr)
            and node.attr not in ours
            and ast.unparse(node.value) != "self"
        )

    assert sorted(name for name, nodes in trees.items() if any(map(is_private, nodes))) == USING_PRIVATE_NAMES


@pytest.mark.parametrize("name", [name for name in vars(compat.TrainerHooks) if re.match("_[a-z]", name)])
def test_a_trainer_without_a_method_that_we_override_is_refused(monkeypatch, name):
    type("Ours", (compat.TrainerHooks, transformers.Trainer), {})
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(diffattn.DiffAttnError, match=f"`{name}`.* transformers {transformers.__version__}"):
        type("Ours", (compat.TrainerHooks, transformers.Trainer), {})


def test_a_private_name_that_is_gone_is_named_before_anything_is_written(zoo, out, hub, monkeypatch):
    model = load(zoo.converted())
    monkeypatch.delattr(transformers.utils.hub.PushToHubMixin, "_upload_modified_files")
    with pytest.raises(diffattn.DiffAttnError, match="_upload_modified_files"):
        model.push_to_hub("acme/tiny")
    monkeypatch.delattr(transformers.modeling_utils, "LoadStateDictConfig")
    assert "`LoadStateDictConfig`" in cli_error("convert", zoo.source("llama"), out)
    assert not out.exists() and not hub.commits


def test_one_declaration_gives_a_keyword_a_flag_and_their_help(monkeypatch):
    @declared
    class Probe(Inspect):
        _: KW_ONLY
        depth: int | None = setting(None, "How deep to look.")

    monkeypatch.setattr(diffattn, "probe", takes(Probe)(lambda options: options.depth), raising=False)
    assert diffattn.probe("model", depth=3) == 3 and "depth: How deep to look." in diffattn.probe.__doc__
    with pytest.raises(TypeError, match="dept"):
        diffattn.probe("model", dept=3)
    (app := typer.Typer()).command()(command(Probe, lambda result: print(repr(result))))
    assert CliRunner().invoke(app, ["model", "--depth", "3"]).output == "3\n"
    assert "How deep to look." in CliRunner().invoke(app, ["--help"]).output


def test_no_function_hides_a_module():
    for found in pkgutil.walk_packages(diffattn.__path__, "diffattn."):
        if found.name.endswith("vllm_models"):  # it needs vLLM
            continue
        module = pkgutil.resolve_name(found.name)
        assert reduce(getattr, found.name.split(".")[1:], diffattn) is module and inspect.ismodule(module)


def test_patching_and_pickling(zoo, out):
    with mock.patch("diffattn.conversion.conversion.write_conversion", return_value=7.0):
        result = diffattn.convert(zoo.smallest(), out)
    assert result.logit_difference == 7.0 and pickle.loads(pickle.dumps(result)) == result
    for function in filter(inspect.isfunction, (getattr(diffattn, name) for name in diffattn.__all__)):
        assert pickle.loads(pickle.dumps(function)) is function
