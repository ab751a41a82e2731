"""The sheets of a workbook, with each cell as a spreadsheet shows it."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.data.files import open_bytes, plain_name
from diffattn.data.forms.cells import NO_VALUE, OTHER_LANGUAGE
from diffattn.errors import DataError

# These two stand for the reader's own short date, which the file does not state. ISO's order is clear to all.
_SHORT_DATES = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm"}
# A format that names months or days in a language whose code does not end in 09, as those of English do.
_FOREIGN_NAMES = re.compile(r"\[\$-(?!(?:\w*09|en\b[^\]]*|F[48]00|x-sys\w+)\])[^\]]+\].*(?:mmm|ddd)", re.IGNORECASE)
_ERAS = re.compile(r"g+e(?!n)|aaa|bb", re.IGNORECASE)  # the years and weekdays of East Asian and Thai calendars
_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|\\.')


@dataclass(frozen=True)
class Sheet:
    name: str
    is_visible: bool
    rows: list[list[str]]


def read_sheets(path: Path) -> list[Sheet]:
    with open_bytes(path) as stream:
        content = stream.read()
    try:
        return list(_READERS[plain_name(path).suffix.lower()](content))
    except Exception as error:  # each library has errors of its own, and passes on those of its parsers
        raise DataError(f"Cannot read {path} as a workbook: {error}") from error


def _shown(value: Any, number_format: str, date1904: bool = False) -> str:
    from xlfmt import format_value

    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if number_format.lower() in ("general", "@") and isinstance(value, int | float):
        return f"{value:.15g}"  # all the digits that a spreadsheet keeps, whatever the width of the column
    if _FOREIGN_NAMES.search(number_format) or _ERAS.search(_LITERALS.sub("", number_format)):
        return OTHER_LANGUAGE
    shown = format_value(value, number_format, date1904=date1904).strip()
    return "#NUM!" if set(shown) == {"#"} else shown  # as for a date before the workbook's first day


def _xlsx_sheets(content: bytes) -> Iterator[Sheet]:
    import openpyxl
    from openpyxl.styles.numbers import builtin_format_id
    from openpyxl.utils.escape import unescape

    # A program that cannot calculate stores no value for a formula, or a zero and this request.
    is_uncalculated = b'fullCalcOnLoad="1"' in zipfile.ZipFile(io.BytesIO(content)).read("xl/workbook.xml")

    def text_of(cell: Any, written: Any) -> str:
        if written.data_type == "f":
            has_none = cell.value is None and cell.data_type != "str"  # That type marks a result of "".
            if has_none or (is_uncalculated and not cell.value):
                return NO_VALUE
        if cell.data_type == "e":  # One name stands for all errors, since each version of Excel adds more.
            return "#N/A"
        if cell.value is None or isinstance(cell.value, str):
            return unescape(cell.value or "")
        return _shown(cell.value, _SHORT_DATES.get(builtin_format_id(cell.number_format), cell.number_format))

    with warnings.catch_warnings(action="ignore"):  # they name the features that saving would lose
        values = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=False)
        for sheet, as_written in zip(values.worksheets, formulas.worksheets, strict=True):
            sheet.reset_dimensions()  # some programs state too few rows
            as_written.reset_dimensions()
            rows = [list(map(text_of, *pair)) for pair in zip(sheet.rows, as_written.rows, strict=True)]
            yield Sheet(sheet.title, sheet.sheet_state == "visible", rows)


def _xls_sheets(content: bytes) -> Iterator[Sheet]:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())

    def text_of(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        key = book.xf_list[cell.xf_index].format_key
        number_format = _SHORT_DATES.get(key) or book.format_map[key].format_str or "General"
        value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
        return _shown(value, number_format, date1904=bool(book.datemode))

    for sheet in book.sheets():
        yield Sheet(sheet.name, sheet.visibility == 0, [list(map(text_of, row)) for row in sheet.get_rows()])


def _ods_sheets(content: bytes) -> Iterator[Sheet]:
    """This format stores the text that each cell shows."""
    from odfdo import Document

    def without_links(part: Any) -> str:
        if part.tag in ("text:tab", "text:line-break"):
            return str(part)
        return (part.text or "") + "".join(without_links(child) + (child.tail or "") for child in part.children)

    def text_of(cell: Any) -> str:
        paragraphs = [without_links(part) for part in cell.children if part.tag == "text:p"]
        return "\n".join(paragraphs) if paragraphs or not cell.formula or cell.type else NO_VALUE

    document = Document(io.BytesIO(content))
    for number, table in enumerate(document.body.tables):
        table.rstrip(aggressive=True)  # a style can be repeated over a million empty rows
        rows = [list(map(text_of, row.cells)) for row in table.rows]
        yield Sheet(table.name, document.get_table_displayed(number), rows)


_READERS: dict[str, Callable[[bytes], Iterator[Sheet]]] = {
    ".xlsx": _xlsx_sheets,
    ".xls": _xls_sheets,
    ".ods": _ods_sheets,
}
