"""Finds a repo's earlier weight files. Transformers would leave them there, and then load them and not the new ones."""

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


def commit_without_stale_weights(
    usual: Any, model: Any, working_dir: Any, repo_id: str, files_timestamps: dict[str, float], **options: Any
) -> Any:
    """The commit of `model.push_to_hub()`. `usual` is Transformers' own way to make it."""
    files = {path.name: path for path in Path(working_dir).iterdir() if path.is_file()}
    written = {name for name, path in files.items() if path.stat().st_mtime > files_timestamps.get(name, 0)}
    if "config.json" not in written or options.get("create_pr"):  # an adapter, or a proposal that may lack rights
        return usual(working_dir, repo_id, files_timestamps, **options)
    api = HfApi(token=options.pop("token", None))
    revision = options.get("revision")
    if revision is not None and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    stale = weight_files(api.list_repo_files(repo_id, revision=revision)) - written
    additions = [CommitOperationAdd(name, files[name]) for name in sorted(written)]
    deletions = [CommitOperationDelete(name) for name in sorted(stale)]
    options["commit_message"] = options.get("commit_message") or f"Upload {type(model).__name__}"
    return api.create_commit(repo_id, [*additions, *deletions], **options)
