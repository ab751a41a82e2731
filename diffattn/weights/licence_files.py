"""Tells a model's licence from other files whose names speak of licences, such as `driver_licenses.csv`."""

import re

from diffattn.modeling_diff.diff_families import FAMILIES

_SUFFIX = re.compile(r"\.(txt|md|markdown|rst|pdf|html)$")
_KINDS = {"license", "licence", "notice", "notices", "copying", "policy"}
# The other words that such a name may have: what the licence covers, which one it is, and whose.
_QUALIFIERS = {
    *"model models code weights use acceptable prohibited agreement terms third party thirdparty".split(),
    *"apache mit bsd gpl lgpl lesser cc by nc sa rail openrail community research open v".split(),
    *"meta nvidia ibm google microsoft tongyi qianwen tencent falcon en zh cn".split(),
    *(re.split("[^a-z]", family)[0] for family in FAMILIES),
}


def is_licence(name: str) -> bool:
    """Every word of the name must be a known one, since the file will be uploaded with the model."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9 ._-]*", name) or re.search(r"\d{3}", name):
        return False
    words = set(re.findall("[a-z]+", _SUFFIX.sub("", name.lower())))
    if "policy" in words and "use" not in words:
        return False
    return bool(words & _KINDS) and words <= _KINDS | _QUALIFIERS


def may_be_licence(name: str) -> bool:
    """A document beside the weights whose name speaks of a licence."""
    return bool(re.fullmatch(r"[^/]*licen[cs]e[^/.]*(\.\d[^/.]*)*", _SUFFIX.sub("", name.lower())))
