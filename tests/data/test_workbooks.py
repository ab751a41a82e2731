"""A cell teaches what it shows."""

import datetime
import zipfile

import openpyxl
import pytest

from tests.support.processes import ROOT
from tests.support.rows import Lesson

SHOWN = [
    (0.15, "0%", "15%"),
    (2134, "00000", "02134"),
    (2.1, "0.00", "2.10"),
    (-1234.5, '"$"#,##0.00_);\\("$"#,##0.00\\)', "($1,234.50)"),
    (datetime.date(2021, 3, 9), "d mmmm yyyy", "9 March 2021"),
    (datetime.time(13, 5), "hh:mm", "13:05"),
    (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
    (1990, "General", "1990"),
    (True, "General", "TRUE"),
    ("two  spaces\nand a line", "General", "two  spaces\nand a line"),
]


def write(path, cells):
    book = openpyxl.Workbook()
    book.active.append(["question", "context", "answer", "remark"])
    for number, (value, number_format, *_) in enumerate(cells, 2):
        book.active.append([f"Row {number}?", "A passage.", value, "#REF!"])
        book.active.cell(number, 3).number_format = number_format
    book.save(path)
    return path


def test_numbers_and_dates_keep_their_form(tmp_path):
    cells = [
        *SHOWN,
        (datetime.date(2021, 3, 9), "mm-dd-yy", "2021-03-09"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
        (5, 'General" kg"', "5 kg"),
        (123456789012345, "General", "123456789012345"),
    ]
    assert Lesson(tmp_path, write(tmp_path / "a.xlsx", cells)).taught == [shown for _, _, shown in cells]


@pytest.mark.parametrize(
    ("value", "number_format", "reason"),
    [
        ("#N/A", "General", "a spreadsheet's error"),
        ("#DIV/0!", "General", "a spreadsheet's error"),
        ("=14+9", "General", "a formula without a stored value"),
        (datetime.date(2021, 3, 9), "[$-407]d. mmmm yyyy", "another language"),
        (datetime.date(2021, 3, 9), '[$-411]ggge"年"', "another language"),
        (datetime.date(1890, 1, 2), "yyyy-mm-dd", "a spreadsheet's error"),
    ],
)
def test_a_cell_without_a_value_is_counted_and_teaches_nothing(tmp_path, value, number_format, reason):
    lesson = Lesson(tmp_path, write(tmp_path / "a.xlsx", [(value, number_format), ("Ann", "General")]))
    assert lesson.taught == ["Ann"]
    assert reason in lesson.notes and "1 row, at /a.xlsx, sheet Sheet, row 2" in lesson.notes


def test_the_zero_that_stands_in_for_a_formulas_value_is_not_taught(tmp_path):
    with zipfile.ZipFile(write(tmp_path / "a.xlsx", [("=14+9", "General"), (0, "General")])) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"]
    parts["xl/worksheets/sheet1.xml"] = sheet.replace(b"<v></v>", b"<v>0</v>").replace(b"<v />", b"<v>0</v>")
    assert parts["xl/worksheets/sheet1.xml"] != sheet
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name, content in parts.items():
            new.writestr(name, content)
    assert Lesson(tmp_path, tmp_path / "b.xlsx").taught == ["0"]


def test_a_link_teaches_its_text(tmp_path):
    with (
        zipfile.ZipFile(ROOT / "tests/fixtures/sheets/shown.ods") as old,
        zipfile.ZipFile(tmp_path / "a.ods", "w") as new,
    ):
        link = b'<text:p><text:a xlink:href="https://example.com">15</text:a><text:tab/>in<text:line-break/>100<'
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<text:p>15%<", link))
    assert Lesson(tmp_path, tmp_path / "a.ods").taught[0] == "15\tin\n100"


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods", "csv"])
def test_one_sheet_as_libreoffice_saves_it(tmp_path, suffix):
    """It has `SHOWN`, and then the formulas =14+9, =1/0 and =""."""
    lesson = Lesson(tmp_path, ROOT / f"tests/fixtures/sheets/shown.{suffix}")
    assert lesson.taught == [*(shown for _, _, shown in SHOWN), "23"]
    assert "a spreadsheet's error" in lesson.notes
