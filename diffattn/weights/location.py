"""Where a model's files are: a folder, or one commit of a Hub repo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from glob import escape
from pathlib import Path

from huggingface_hub import HfFileSystem, errors, hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.utils import validate_repo_id

from diffattn.core.activity import doing
from diffattn.core.stamps import stamp_of
from diffattn.errors import CheckpointError
from diffattn.weights.tensors import WeightFile, reading

CONFIG_FILE = "config.json"
ADAPTER_FOLDER = "adapter"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TRAINER_STATE = "trainer_state.json"  # a training checkpoint counts as whole while it has this file
_GGUF = "{} is in GGUF format, which cannot be converted. Give the original Transformers checkpoint."


@dataclass(frozen=True)
class Location:
    name: str  # as the user gave it
    folder: Path  # for a Hub repo, its snapshot in the cache, which holds only what was fetched
    files: frozenset[str]
    commit: str | None = None
    stamps: dict[str, str | None] | None = None  # of a folder's files when it was located
    is_partial: bool = False  # The Hub could not list its files, so they are only those in the cache.

    @classmethod
    def nowhere(cls, name: str) -> "Location":
        """Of a model that has no files yet."""
        return cls(name, Path(os.devnull), frozenset())

    @property
    def repo_id(self) -> str | None:
        return self.name if self.commit else None

    def changed_files(self) -> set[str]:
        """Those that were touched, added or removed since it was located. A commit on the Hub cannot change."""
        if self.stamps is None:
            return set()
        return {name for name, _ in self.stamps.items() ^ _stamps_in(self.folder).items()}

    def fetch(self, names: list[str]) -> None:
        """Download those of the files that the repo has, unless they are in the cache."""
        absent = [escape(name) for name in names if name in self.files and not os.path.exists(self.folder / name)]
        if self.commit and absent:
            with _hub_errors(self.name), doing(f"downloading {self.name}"):
                snapshot_download(self.name, revision=self.commit, allow_patterns=absent)

    def weight_file(self, name: str) -> WeightFile:
        path = self.folder / name
        if os.path.isfile(path):
            return WeightFile.at(path)
        if not self.commit or name not in self.files:
            raise CheckpointError(f"{name} is missing from {self.name}. Copy or download the model again.")
        hub = HfFileSystem()
        remote = f"{self.name}@{self.commit}/{name}"
        with _hub_errors(self.name):
            return WeightFile(f"{self.name}/{name}", hub.size(remote), partial(hub.open, remote, block_size=1 << 16))


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Find `model`. A Hub id is resolved to a commit here, once, and everything else is read from that commit."""
    name = os.fspath(model)
    path = Path(model).expanduser()
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"--revision applies to Hub repos, and {name} is a folder. Leave it out.")
        stamps = _stamps_in(path)
        return Location(name, path, frozenset(stamps), stamps=stamps)
    if os.path.exists(path):
        raise CheckpointError(_GGUF.format(name) if name.endswith(".gguf") else f"{name} is a file. Give its folder.")
    return _locate_on_hub(name, revision)


def require_config(name: str, files: frozenset[str]) -> None:
    if CONFIG_FILE in files:
        return
    if any(file.endswith(".gguf") for file in files):
        raise CheckpointError(_GGUF.format(name))
    raise CheckpointError(f"{name} has no {CONFIG_FILE}. Give the folder that `save_pretrained` wrote.")


def _files_in(folder: Path) -> frozenset[str]:
    with reading(folder):
        paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
        # A dangling link counts, so that it is reported and not passed over.
        return frozenset(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def _stamps_in(folder: Path) -> dict[str, str | None]:
    return {name: stamp_of(folder / name) for name in _files_in(folder)}


def is_repo_id(name: object) -> bool:
    try:
        validate_repo_id(str(name))
    except errors.HFValidationError:
        return False
    return isinstance(name, str)


def _locate_on_hub(name: str, revision: str | None) -> Location:
    if not is_repo_id(name):
        raise CheckpointError(f"There is no folder {name}, and that is not a Hub id. Check the path.")
    with _hub_errors(name, revision):
        try:
            folder = Path(hf_hub_download(name, CONFIG_FILE, revision=revision)).parent
        except errors.RemoteEntryNotFoundError:
            files = frozenset(list_repo_files(name, revision=revision))
            others = sorted(files & {ADAPTER_CONFIG_FILE, "tokenizer_config.json"})
            if not others:
                require_config(name, files)
            folder = Path(hf_hub_download(name, others[0], revision=revision)).parent
    with _hub_errors(name, revision):
        return _at_commit(name, folder)


def _at_commit(name: str, snapshot: Path) -> Location:
    """If the Hub cannot list its files, go on with what the cache has, as Transformers does."""
    try:
        return Location(name, snapshot, frozenset(list_repo_files(name, revision=snapshot.name)), snapshot.name)
    except Exception as error:
        cached = _files_in(snapshot)
        if _status_of(error) and not any(file.endswith((".safetensors", ".bin")) for file in cached):
            raise  # The model would seem to have no weights.
        return Location(name, snapshot, cached, snapshot.name, is_partial=True)


def _status_of(error: BaseException) -> int | None:
    return getattr(getattr(_response_error(error), "response", None), "status_code", None)


def _response_error(error: BaseException) -> BaseException:
    return error if getattr(error, "response", None) is not None else error.__cause__ or error


@contextmanager
def _hub_errors(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision!r}. Give a branch, a tag or a commit.") from error
    except CheckpointError:
        raise
    except Exception as error:  # the client's transport errors share no base class across its versions
        status, said = _status_of(error), getattr(_response_error(error), "server_message", None)
        if status == 429:
            raise CheckpointError(
                f"The Hub's rate limit was reached while reading {name}. Wait five minutes, and run the command again. "
                "The limit is higher after `hf auth login`."
            ) from error
        if status == 403 and said:
            raise CheckpointError(f"The Hub does not let you read {name}: {' '.join(said.split())}") from error
        if status in (401, 403, 404):
            at = f" at revision {revision!r}" if revision else ""
            raise CheckpointError(
                f"There is no folder {name}, and the Hub has no such model{at} that you may read. "
                "Check the spelling; for a private repo, log in with `hf auth login`."
            ) from error
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise CheckpointError(
            f"There is no folder {name}, and it could not be downloaded from the Hub: {reason} "
            "Check the name, the connection and the space in the Hub cache."
        ) from error
