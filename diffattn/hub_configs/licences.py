"""What Meta's Llama licences ask of a model that is derived from theirs. The phrases are the licences' own."""

from dataclasses import dataclass
from typing import Any

_RESERVED = "Meta Platforms, Inc. All Rights Reserved."


@dataclass(frozen=True)
class Terms:
    notice: str  # for a file named NOTICE
    credit: str | None  # to be displayed
    prefix: str | None  # with which the name of a published model must begin

    def allow_name(self, repo_id: str) -> bool:
        name = repo_id.split("/")[-1]
        return _letters_and_digits(name).startswith(_letters_and_digits(self.prefix or ""))


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def _community(model: str, credit: str = "Built with Llama", prefix: str = "Llama") -> Terms:
    return Terms(f"{model} is licensed under the {model} Community License, Copyright © {_RESERVED}", credit, prefix)


_TERMS = {
    "llama2": Terms(f"Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) {_RESERVED}", None, None),
    "llama3": _community("Meta Llama 3", "Built with Meta Llama 3", "Llama 3"),
    **{f"llama{version}": _community(f"Llama {version}") for version in ("3.1", "3.2", "3.3", "4")},
}


def terms_of(metadata: Any) -> Terms | None:
    """`metadata` is that of a model card."""
    licence = str(metadata.get("license")).lower()
    name = str(metadata.get("license_name")).lower()
    return _TERMS.get(licence) or _TERMS.get(name)
