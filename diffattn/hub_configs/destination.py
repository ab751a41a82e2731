"""A branch of a Hub repo that the user may write to."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, ModelInfo, constants, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import get_session, hf_raise_for_status

from diffattn.core.activity import doing
from diffattn.errors import CheckpointError, DiffAttnError, HubError
from diffattn.hub_configs.licences import terms_of
from diffattn.hub_configs.remote_code import modeling_files
from diffattn.hub_configs.stale_weights import weight_files
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, CONFIG_FILE, is_repo_id
from diffattn.weights.model import Checkpoint
from diffattn.weights.record import RECORD_FILE
from diffattn.weights.side_files import tokenizer_files
from diffattn.weights.training_log import LOG_FILE
from diffattn_settings.commands import Uploads
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Seconds before each further try. The client retries the transfer of a file, but not the commit or the checks.
RETRY_WAITS = (5, 30, 120, 180)  # which together outlast the five minutes over which the Hub counts requests


@dataclass(frozen=True)
class Lineage:
    """Where an upload comes from."""

    source: dict[str, Any]  # as `Checkpoint.source` gives it
    repos: frozenset[str]  # those on the Hub whose weights went into it
    adapter_base: str | None = None  # if only an adapter goes up

    @classmethod
    def of(cls, model: Checkpoint, adapter_base: str | None = None) -> "Lineage":
        repos: list[Any] = [model.source.get("repo_id"), model.location.repo_id, model.origin.repo_id]
        repos += [entry.get(key) for entry in model.history for key in ("parent", "repo_id")]
        return cls(model.source, frozenset(filter(is_repo_id, repos)), adapter_base)

    @property
    def note_file(self) -> str:
        """The file in which an earlier upload of this kind says where it came from."""
        return ADAPTER_CONFIG_FILE if self.adapter_base else RECORD_FILE

    def matches(self, note: dict[str, Any]) -> bool:
        if self.adapter_base:
            return note.get("base_model_name_or_path") == self.adapter_base
        theirs = note.get("source")
        known_by = [key for key in ("repo_id", "hash") if self.source.get(key)]
        return isinstance(theirs, dict) and any(theirs.get(key) == self.source[key] for key in known_by)


@dataclass(frozen=True)
class Destination:
    repo_id: str
    branch: str
    options: Uploads
    lineage: Lineage

    @classmethod
    def prepare(cls, repo: str, options: Uploads, lineage: Lineage, card: ModelCard) -> "Destination":
        """Create `REPO[@BRANCH]` if it is missing, and check that it can be written without a leak or a loss.

        `card` has the metadata that will go up. Left to itself, the Hub would check that only with the commit.
        """
        name, _, branch = repo.partition("@")
        if not is_repo_id(name):
            raise HubError(f"{name!r} is not a Hub repo id. Write it as owner/name.")
        if options.public and options.private:
            raise HubError("--public and --private contradict each other. Give one of them.")
        if get_token() is None:
            raise HubError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
        terms = terms_of(card.data)
        if terms and not terms.allow_name(name):
            logger.warning("The source's licence asks that a published model's name begin with %r.", terms.prefix)

        def attempt() -> "Destination":
            _validate(card)
            api = HfApi()
            repo_id = api.create_repo(name, private=not options.public, exist_ok=True).repo_id
            destination = cls(repo_id, branch or "main", options, lineage)
            if destination.branch == "main" and repo_id.lower() == str(lineage.source.get("repo_id")).lower():
                raise HubError(f"{repo_id} is this model's source, and would be replaced. Use another repo or branch.")
            api.auth_check(repo_id, write=True)
            destination._check_visibility(api)
            if destination.branch != "main":
                api.create_branch(repo_id, branch=branch, exist_ok=True)
            destination._replaceable_head(api)
            return destination

        return _with_retries(name, attempt)

    def _check_visibility(self, api: HfApi) -> None:
        if api.model_info(self.repo_id).private:
            if self.options.public:
                raise HubError(f"{self.repo_id} is private. Make it public on the Hub, or leave --public out.")
            return
        if self.options.private:
            raise HubError(f"{self.repo_id} exists and is public. Make it private on the Hub, or leave --private out.")
        if self.options.public:
            return
        for origin in sorted(self.lineage.repos):
            if not _is_open_to_all(api, origin):
                raise HubError(
                    f"{self.repo_id} is public, and this model comes from {origin}, which is private or gated. "
                    "Choose a private repo, or add --public."
                )

    def _replaceable_head(self, api: HfApi) -> ModelInfo:
        """The branch as it is now. One that holds another model is refused."""
        head = api.model_info(self.repo_id, revision=self.branch)
        names = _names(head)
        if self.lineage.adapter_base and CONFIG_FILE in names:
            raise HubError(f"{self.repo_id} holds a whole model. Give the adapter a repo of its own.")
        if self.options.overwrite or not (weight_files(names) or CONFIG_FILE in names):
            return head
        if self.branch != "main" and head.sha == api.model_info(self.repo_id).sha:
            return head  # a new branch, and main keeps all that it holds
        if self.lineage.note_file in names:
            note = api.hf_hub_download(self.repo_id, self.lineage.note_file, revision=head.sha)
            with suppress(CheckpointError):  # a damaged note shows nothing
                if self.lineage.matches(read_object(Path(note))):
                    return head
        raise HubError(
            f"{self.repo_id} holds a model that is not known to come from the same source. "
            "Choose another repo or branch, or replace that model with --overwrite."
        )

    @contextmanager
    def reassuring(self, model: Path | str) -> Iterator[None]:
        """Add to a failure that nothing is lost, and the command that tries again."""
        try:
            yield
        except (HubError, CheckpointError) as error:
            command = ["diffattn", "push", str(model), self.repo_id]
            if self.branch != "main":
                command += ["--revision", self.branch]
            if self.lineage.adapter_base:
                command += ["--adapter", "--base", self.lineage.adapter_base]
            command += [f"--{name}" for name, is_on in values_of(self.options, Uploads).items() if is_on]
            raise type(error)(f"{error} The model is safe in {model}. To upload it: {shlex.join(command)}") from error

    def commit(self, files: dict[str, Path | bytes]) -> str:
        """Add `files`, and delete the rest of an earlier upload, in one commit. Returns its URL.

        The client's `upload_folder` would split a slow upload into several commits.
        """
        api = HfApi()
        additions = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]

        def attempt() -> str:
            head = self._replaceable_head(api)
            others = _names(head) - files.keys()
            stale = weight_files(others) | tokenizer_files(others)
            if not self.lineage.adapter_base:
                stale |= modeling_files(others) | (others & {RECORD_FILE, LOG_FILE})
            deletions = [CommitOperationDelete(name) for name in sorted(stale)]
            # With `parent_commit`, the Hub refuses if someone else has pushed since the files were listed.
            return api.create_commit(
                self.repo_id,
                [*additions, *deletions],
                commit_message="Upload with diffattn",
                revision=self.branch,
                parent_commit=head.sha,
            ).commit_url

        with doing(f"uploading to {self.repo_id}"):
            return _with_retries(self.repo_id, attempt)


def _names(head: ModelInfo) -> set[str]:
    return {file.rfilename for file in head.siblings or []}


def _is_open_to_all(api: HfApi, repo_id: str) -> bool:
    try:
        info = api.model_info(repo_id)
    except RepositoryNotFoundError:  # which is also the answer for someone else's private repo
        return False
    return not (info.private or info.gated)


def _validate(card: ModelCard) -> None:
    """In huggingface_hub 1, `card.validate()` would ignore HF_ENDPOINT and send the card to the public Hub."""
    url = f"{constants.ENDPOINT}/api/validate-yaml"
    body = {"repoType": "model", "content": str(card)}
    response = get_session().post(url, json=body, headers={"Accept": "text/plain"})
    if response.status_code == 400:
        raise HubError(
            f"The Hub refuses the metadata of this model's card: {' '.join(response.text.split()):.500} Correct it at "
            "the top of the model's README.md, or write the result without uploading, correct its card, and push it "
            "then."
        )
    hf_raise_for_status(response)


def _with_retries(repo_id: str, request: Callable[[], T]) -> T:
    waits = list(RETRY_WAITS)
    while True:
        try:
            return request()
        except DiffAttnError:
            raise
        except Exception as error:  # the client's transport errors share no base class across its versions
            cause = error if hasattr(error, "response") else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            reason = " ".join(str(getattr(cause, "server_message", None) or cause).split())
            if status == 401:
                raise HubError("The Hub rejected the token. Run `hf auth login` with a valid one.") from error
            if status in (403, 404):
                raise HubError(
                    f"You may not write to {repo_id} ({reason}). "
                    "Check the owner's name, your storage quota, and that the token has write access."
                ) from error
            if status is not None:
                is_transient = status in (408, 412, 429) or status >= 500
            else:
                is_transient = not isinstance(cause, ValueError) and not constants.HF_HUB_OFFLINE
            problem = "The Hub's rate limit was reached" if status == 429 else f"The upload failed: {reason}"
            if not is_transient or not waits:
                raise HubError(f"{problem}. {repo_id} has either all of the new files or none.") from error
            logger.warning("%s. Trying again in %d s.", problem, waits[0])
            time.sleep(waits.pop(0))
