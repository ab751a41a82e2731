"""`model.push_to_hub()` that removes stale weights, which Transformers would leave to shadow the new ones."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_(config|model)\.\w+"
)


def weight_files(names: Iterable[str]) -> set[str]:
    """The files in a repo's root that decide which weights `from_pretrained` loads."""
    return {name for name in names if _WEIGHTS.fullmatch(name)}


class ReplacesWeightsOnPush:
    def _upload_modified_files(
        self, working_dir: Any, repo_id: str, files_timestamps: dict[str, float], token: Any = None, **options: Any
    ) -> Any:
        folder, api, revision = Path(working_dir), HfApi(token=token), options.get("revision")
        files = {path.name: path for path in folder.iterdir() if path.is_file()}
        written = {name for name, path in files.items() if path.stat().st_mtime > files_timestamps.get(name, 0)}
        if "config.json" not in written or options.get("create_pr"):  # an adapter, or a proposal that may lack rights
            upload = super()._upload_modified_files  # type: ignore[misc]
            return upload(working_dir, repo_id, files_timestamps, token=token, **options)
        if revision is not None and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        stale = weight_files(api.list_repo_files(repo_id, revision=revision)) - written
        operations: list[Any] = [
            *(CommitOperationAdd(name, files[name]) for name in sorted(written)),
            *(CommitOperationDelete(name) for name in sorted(stale)),
        ]
        options["commit_message"] = options.get("commit_message") or f"Upload {type(self).__name__}"
        return api.create_commit(repo_id, operations, **options)
