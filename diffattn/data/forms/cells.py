"""Reads back the lists and objects that an export to a table turned into text."""

import ast
import json
import re
from typing import Any

from diffattn.core.limits import TOO_DEEP, check_nesting

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|,\s*(?:dtype|shape)=(?:\([^)]*\)|[^,)]*)|[\w.+-]+\(?|\S")
_STRUCTURED = re.compile(r"""\s*(?:\[\s*)+(?:\{\s*["']|["']|array\()|\s*\{\s*["']""")

# What stands in place of a value: a spreadsheet's errors, also in an export to CSV, and two marks of our own.
NO_VALUE = "#NO STORED VALUE!"
OTHER_LANGUAGE = "#DATE IN ANOTHER LANGUAGE!"
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!)|Err:\d{3}")


class Cell(str):
    """Text from a table, which may have been something else before."""

    __slots__ = ()


class FromText(dict):
    """An object that was given as JSON text, so that no table format has added keys to it."""


def fault_in(value: Any) -> str | None:
    """Why a cell has no value that could be taught, if that is so."""
    if not isinstance(value, Cell):
        return None
    if value == NO_VALUE:
        return "is a formula without a stored value. Open the file in a spreadsheet, and save it"
    if value == OTHER_LANGUAGE:
        return "is a date with names in another language than English. Save the sheet as CSV"
    return "shows a spreadsheet's error, such as #N/A" if _ERROR.fullmatch(value) else None


def decoded(value: Any) -> Any:
    """The list or object that a text spells in JSON, or as Python and NumPy print it. Else the value as it is."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    try:
        found = json.loads(value, object_hook=FromText)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        found = _printed(value)
    check_nesting(found)
    return found


def required(value: Any, name: str) -> Any:
    """Like `decoded`, for a field that usually holds a list. A cell that only begins as one is refused."""
    found = decoded(value)
    if isinstance(found, Cell) and _STRUCTURED.match(found) and (found.rstrip()[-1] in "]}" or found.endswith("...")):
        raise ValueError(
            f"`{name}` was a list or an object, and cannot be read back from {found:.60}. Save it as JSONL."
        )
    return found


def is_printed_object(value: Any) -> bool:
    """Whether a cell is a list of texts or an object as Python prints it, which nobody writes by hand."""
    if not (isinstance(value, Cell) and _STRUCTURED.match(value) and re.match(r"[\s\[{]*(?:'|array\()", value)):
        return False
    return not isinstance(decoded(value), str)


def _printed(text: str) -> Any:
    """NumPy leaves out the commas, where Python would silently join the texts, and wraps inner lists in `array()`."""
    parts = []
    after_value = False
    for token in _TOKEN.findall(text):
        if token == "...":  # NumPy left items out
            return text
        if len(token) > 1 and token[0] == ",":  # an array's dtype or shape
            continue
        if re.fullmatch(r"(array|np\.\w+)\(", token):
            token = "("
        if after_value and token not in ")]},:":
            parts.append(",")
        parts.append("None" if token == "nan" else token)
        after_value = token not in "([{,:"
    try:
        found = ast.literal_eval("".join(parts))
        return json.loads(json.dumps(found))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
