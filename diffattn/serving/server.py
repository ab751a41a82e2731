"""Transformers' own server, with diffattn's classes known to it.

The server starts processes of its own, and each imports the main module again. So this must be that module, and must
make the classes known as it is imported.
"""

import inspect
import logging
from typing import Any

import transformers
import typer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils.import_utils import is_serve_available

import diffattn
from diffattn.modeling_diff.diff_config import architecture_alias
from diffattn.modeling_diff.modeling_diff import CLASSES
from diffattn.weights.opening import open_model

logger = logging.getLogger("diffattn")


_LAZY_MODULE: Any = type(transformers)


def _look_up(module: Any, name: str, usual: Any = _LAZY_MODULE.__getattr__) -> Any:
    """The server looks `architectures[0]` up in the `transformers` package."""
    return getattr(diffattn, name) if name.startswith("DiffAttn") else usual(module, name)


# On the class, because the package replaces its own module object as its parts are imported.
_LAZY_MODULE.__getattr__ = _look_up
for _name, (_family, _) in CLASSES.items():  # by this table it tells whether a model takes images
    if _name.endswith("ForConditionalGeneration"):
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.update({name: name for name in (_name, architecture_alias(_name))})


def main() -> None:
    if not is_serve_available():
        raise diffattn.SettingsError('The server needs more packages: pip install "transformers[serving]"')
    from transformers.cli.serve import Serve

    def serve(force_model: str | None, **options: Any) -> None:
        if force_model is None:
            raise diffattn.SettingsError("Name the model to serve, as in `diffattn serve run/model`.")
        name, at, revision = force_model.rpartition("@")
        model = open_model(*((name, revision) if at else (force_model,)), download=False, any_family=True)
        if options["continuous_batching"] and (
            model.is_diffllama or (model.variant and model.config.variant.splits_keys)
        ):
            logger.warning("Continuous batching is off, because its paged cache cannot hold two sets of keys.")
            options["continuous_batching"] = False
        Serve(force_model, **options)

    vars(serve)["__signature__"], serve.__doc__ = inspect.signature(Serve), Serve.__doc__
    serve.__annotations__ = Serve.__init__.__annotations__
    (app := typer.Typer(add_completion=False, pretty_exceptions_enable=False)).command()(serve)
    app(prog_name="diffattn serve")


if __name__ == "__main__":
    main()
