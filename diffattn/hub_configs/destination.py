"""A branch of a Hub repo that the user may write to."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token

from diffattn.checkpoint.location import is_repo_id
from diffattn.errors import DiffAttnError, HubError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Seconds before each further try. The client retries single transfers itself, but not the calls around them.
RETRY_WAITS = (5, 30, 120)


@dataclass(frozen=True)
class Destination:
    repo_id: str
    branch: str

    @classmethod
    def prepare(cls, repo: str, private: bool, source: str | None = None) -> "Destination":
        """Create `REPO[@BRANCH]` if it is missing, and check that it can be written. The repo `source` is refused."""
        name, _, branch = repo.partition("@")
        if not is_repo_id(name):
            raise HubError(f"{name!r} is not a Hub repo id. Write it as owner/name.")
        if get_token() is None:
            raise HubError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi()
        repo_id = _call(name, lambda: api.create_repo(name, private=private or None, exist_ok=True).repo_id)
        destination = cls(repo_id, branch or "main")
        if destination == cls(str(source), "main"):
            raise HubError(f"{repo_id} is this model's source, and would be replaced. Choose another repo or branch.")
        _call(repo_id, lambda: api.auth_check(repo_id, write=True))
        if private and not _call(repo_id, lambda: api.model_info(repo_id).private):
            raise HubError(f"{repo_id} exists and is public. Make it private on the Hub first, or leave --private out.")
        if destination.branch != "main":
            _call(repo_id, lambda: api.create_branch(repo_id, branch=branch, exist_ok=True))
        return destination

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
                    "Check the owner's name, and that the token has write access."
                ) from error
            if status is not None:
                passing = status in (408, 412, 429) or status >= 500
            else:
                passing = not isinstance(cause, ValueError) and not constants.HF_HUB_OFFLINE
            problem = "The Hub's rate limit was reached" if status == 429 else f"The upload failed: {reason}"
            if not passing or (wait := next(waits, None)) is None:
                raise HubError(
                    f"{problem}. {repo_id} has either all of the new files or none, and the local model is whole. "
                    "Try `diffattn push` again later."
                ) from error
            logger.warning("%s. Trying again in %d s.", problem, wait)
            time.sleep(wait)
