"""Transformers' own server, with diffattn's classes known to it.

The server starts processes of its own, and each imports the main module again. So this must be that module, and must
prepare Transformers as they import it.
"""

import inspect
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import transformers
import typer
from accelerate.utils import patch_environment
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils.import_utils import is_serve_available

import diffattn
from diffattn.core.compat import redirect_server
from diffattn.errors import OutputError, SettingsError
from diffattn.hub_configs.model_folder import write_model
from diffattn.modeling_diff.diff_config import architecture_alias
from diffattn.modeling_diff.modeling_diff import EVERY_CLASS
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import Merged, open_model

logger = logging.getLogger("diffattn")

# The environment variable that tells the server's other processes where the model's files are.
_FOLDER = "DIFFATTN_SERVED_FOLDER"


def _prepare_transformers() -> None:
    """Make our classes known to the server, and tell it where the model's files are."""
    lazy_module: Any = type(transformers)
    usual = lazy_module.__getattr__

    def look_up(module: Any, name: str) -> Any:
        return getattr(diffattn, name) if name.startswith("DiffAttn") else usual(module, name)

    # The server looks `architectures[0]` up in the package, which replaces its own module object as it is imported.
    lazy_module.__getattr__ = look_up
    for name in EVERY_CLASS:  # by this table it tells whether a model takes images
        if name.endswith("ForConditionalGeneration"):
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.update({key: key for key in (name, architecture_alias(name))})
    if os.environ.get(_FOLDER):
        redirect_server(os.environ[_FOLDER])


def _open(name: str, base: str | None) -> Checkpoint:
    repo, _, revision = name.rpartition("@") if "@" in name and not os.path.exists(name) else (name, "", "")
    return open_model(repo, revision or None, base, any_family=True)


@contextmanager
def _folder_of(model: Checkpoint) -> Iterator[str]:
    """Where the server is to load from. A merged model is in no file, so it is written to a temporary folder."""
    if not isinstance(model, Merged):
        # A Hub repo keeps its name, by which the server fetches the other files that it needs.
        yield "" if model.location.repo_id else str(model.location.folder)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # the default would leave the folder behind
    with tempfile.TemporaryDirectory(prefix="diffattn-") as folder:
        try:
            write_model(Path(folder), model, model.raw_config, model.tensors, model.record)
        except OSError as error:
            raise OutputError(
                f"Cannot write the merged model to {folder}: {error.strerror}. "
                "Free some space there, or set TMPDIR to a folder on another disk."
            ) from error
        yield folder


def serve(force_model: str | None, base: str | None, **options: Any) -> None:
    from transformers.cli.serve import Serve

    if force_model is None:
        raise SettingsError("Name the model to serve, as in `diffattn serve run/model`.")
    model = _open(force_model, base)
    model.require_language_model()
    model.stored_tensors()  # the server would end in a traceback on a damaged file
    splits_keys = model.is_diffllama or (model.is_differential and model.config.variant.splits_keys)
    if options["continuous_batching"] and splits_keys:
        logger.warning("Continuous batching is off, because this server cannot page two sets of keys. vLLM can.")
        options["continuous_batching"] = False
    with _folder_of(model) as folder, patch_environment(**{_FOLDER: folder}):
        _prepare_transformers()
        Serve(force_model, **options)


def main(arguments: list[str] | None) -> None:
    if not is_serve_available():
        raise SettingsError('The server needs more packages: pip install "transformers[serving]"')
    from transformers.cli.serve import Serve

    kind = Annotated[str | None, typer.Option(help="The base of an adapter, in place of the one that it names.")]
    base = inspect.Parameter("base", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
    vars(serve)["__signature__"] = inspect.Signature([*inspect.signature(Serve).parameters.values(), base])
    serve.__annotations__ = Serve.__init__.__annotations__ | {"base": kind}
    serve.__doc__ = Serve.__doc__
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(serve)
    app(arguments, prog_name="diffattn serve")


if __name__ == "__main__":
    main(globals().get("ARGUMENTS"))  # `diffattn serve` sets them
elif __name__ == "__mp_main__":
    _prepare_transformers()
