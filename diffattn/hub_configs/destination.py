"""A branch of a Hub repo that the user may write to."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, constants, get_token
from huggingface_hub.utils import get_session, hf_raise_for_status

from diffattn.checkpoint.location import is_repo_id
from diffattn.errors import CheckpointError, DiffAttnError, HubError
from diffattn.hub_configs.licences import terms_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Seconds before each further try. The client retries single transfers itself, but not the calls around them.
RETRY_WAITS = (5, 30, 120)


@dataclass(frozen=True)
class Destination:
    repo_id: str
    branch: str
    private: bool

    @classmethod
    def prepare(cls, repo: str, private: bool, source: str | None, card: ModelCard) -> "Destination":
        """Create `REPO[@BRANCH]` if it is missing, and check that it can be written. The repo `source` is refused.

        `card` has the metadata that will go up. Left to itself, the Hub would check that only with the commit.
        """
        name, _, branch = repo.partition("@")
        if not is_repo_id(name):
            raise HubError(f"{name!r} is not a Hub repo id. Write it as owner/name.")
        if get_token() is None:
            raise HubError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
        _call(name, lambda: _validate(card))
        if (terms := terms_of(card.data)) and not terms.allow_name(name):
            logger.warning("The source's licence asks that a published model's name begin with %r.", terms.prefix)
        api = HfApi()
        repo_id = _call(name, lambda: api.create_repo(name, private=private or None, exist_ok=True).repo_id)
        destination = cls(repo_id, branch or "main", private)
        if destination == cls(str(source), "main", private):
            raise HubError(f"{repo_id} is this model's source, and would be replaced. Choose another repo or branch.")
        _call(repo_id, lambda: api.auth_check(repo_id, write=True))
        if private and not _call(repo_id, lambda: api.model_info(repo_id).private):
            raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first, or leave --private out.")
        if destination.branch != "main":
            _call(repo_id, lambda: api.create_branch(repo_id, branch=branch, exist_ok=True))
        return destination

    @contextmanager
    def reassuring(self, model: Path | str, *flags: str) -> Iterator[None]:
        """Add to a failure that nothing is lost, and the command that tries again."""
        try:
            yield
        except (HubError, CheckpointError) as error:
            branch = ["--revision", self.branch] * (self.branch != "main")
            command = ["diffattn", "push", str(model), self.repo_id, *branch, *["--private"] * self.private, *flags]
            raise type(error)(f"{error} The model is safe in {model}. To upload it: {shlex.join(command)}") from error

    def commit(self, files: dict[str, Path | bytes], stale: Callable[[set[str]], set[str]]) -> str:
        """Add `files`, and delete what `stale` picks from the repo's other files, in one commit. Returns its URL."""
        api = HfApi()
        additions = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]

        def attempt() -> str:
            head = api.model_info(self.repo_id, revision=self.branch)
            others = {file.rfilename for file in head.siblings or []} - files.keys()
            operations: list[Any] = [*additions, *(CommitOperationDelete(name) for name in sorted(stale(others)))]
            # With `parent_commit`, the Hub refuses if someone else has pushed since the files were listed.
            return api.create_commit(
                self.repo_id,
                operations,
                commit_message="Upload with diffattn",
                revision=self.branch,
                parent_commit=head.sha,
            ).commit_url

        return _call(self.repo_id, attempt)


def _validate(card: ModelCard) -> None:
    """In huggingface_hub 1, `card.validate()` would ignore HF_ENDPOINT and send the card to the public Hub."""
    body = {"repoType": "model", "content": str(card)}
    response = get_session().post(
        f"{constants.ENDPOINT}/api/validate-yaml", json=body, headers={"Accept": "text/plain"}
    )
    if response.status_code == 400:
        raise HubError(
            f"The Hub refuses the metadata of this model's card: {' '.join(response.text.split()):.500} Correct it at "
            "the top of the model's README.md, or write the result without uploading, correct its card, and push it "
            "then."
        )
    hf_raise_for_status(response)


def _call(repo_id: str, request: Callable[[], T]) -> T:
    waits = iter(RETRY_WAITS)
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
                passing = status in (408, 412, 429) or status >= 500
            else:
                passing = not isinstance(cause, ValueError) and not constants.HF_HUB_OFFLINE
            problem = "The Hub's rate limit was reached" if status == 429 else f"The upload failed: {reason}"
            if not passing or (wait := next(waits, None)) is None:
                raise HubError(f"{problem}. {repo_id} has either all of the new files or none.") from error
            logger.warning("%s. Trying again in %d s.", problem, wait)
            time.sleep(wait)
