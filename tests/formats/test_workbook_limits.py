"""A small workbook never takes much memory, whatever it stands for."""

import io
import tracemalloc
import zipfile

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import members
from icefeed.formats.chunks import Parser
from icefeed.formats.plan import Findings, FormatOptions
from tests.support.reading import read, schema_of
from tests.support.workbooks import edited, workbook

SCHEMA = schema_of(id="int", v="string")
ROWS = [["id", "v"], [1, "x"]]
SHEET = "xl/worksheets/sheet1.xml"
ONE = '<table:table-cell office:value-type="float" office:value="1" %s/>'


def xlsx_with(rows, shared=None, **more_sheets):
    data = edited(workbook(ROWS, **more_sheets), SHEET, "</sheetData>", f"{rows}</sheetData>")
    if shared is None:
        return data
    with zipfile.ZipFile(out := io.BytesIO(data), "a") as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{shared}</t></si></sst>")
    return out.getvalue()


def ods_with(rows):
    return edited(workbook(ROWS, "ods"), "content.xml", "</table:table>", f"{rows}</table:table>")


def ods_row(cells, repeats=1):
    return f'<table:table-row table:number-rows-repeated="{repeats}">{cells}</table:table-row>'


def rows_and_peak(data):
    """How many rows a workbook has, and the most MB that Python held while they were read."""
    parser = Parser(FormatOptions("xlsx"), SCHEMA, keeps_unknown=False)
    assert parser.format_reader  # Its imports do not count.
    member = next(every := members(io.BytesIO(data), FormatOptions("xlsx")))
    tracemalloc.start()
    try:
        count = sum(chunk.length for chunk in parser.chunks(member, (), Findings()))
        return count, tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
        every.close()


def test_a_stray_cell_far_away_costs_nothing():
    gap = '<table:table-cell table:number-columns-repeated="16383"/>'
    ods = ods_with(ods_row(gap, 1_000_000) + ods_row(gap + ONE % ""))
    xlsx = xlsx_with('<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')
    for data in (ods, xlsx):
        count, peak = rows_and_peak(data)
        assert count == 1
        assert peak < 20
        got = read(data, SCHEMA, "xlsx")
        assert got.rows == [{"id": 1, "v": "x"}]
        assert [reject.cause.code for reject in got.rejects] == ["cell_count"]


def test_one_long_text_in_many_cells_is_not_held_many_times():
    rows = '<row><c><v>1</v></c><c t="s"><v>0</v></c></row>' * 4000
    count, peak = rows_and_peak(xlsx_with(rows, shared="x" * 30_000))
    assert count == 4001
    assert peak < 60  # Half of what the cells hold.


def test_a_sheet_that_is_not_loaded_is_not_read():
    data = edited(workbook(ROWS, Other=[[1]]), "xl/worksheets/sheet2.xml", "<row", "<<")
    assert read(data, SCHEMA, "xlsx", sheet="First").column("id") == [1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ods_with(ods_row(ONE % 'table:number-columns-repeated="900"', 10**6)),
            "over 20,000,000 cells by row 1,000,002",
        ),
        (
            lambda: edited(ods_with(""), "content.xml", ">x<", '><text:s text:c="2000000000"/><'),
            "row 2 has over 8,000,000 characters",
        ),
        (
            lambda: xlsx_with("<row>" + '<c t="s"><v>0</v></c>' * 999 + "</row>", "x" * 30_000),
            "row 3 has over 8,000,000 characters",
        ),
        (
            lambda: xlsx_with("<row>" + "<c/>" * 700_000 + "</row>"),
            "a row or a text in its part .* is too large",
        ),
        (
            lambda: edited(xlsx_with(""), SHEET, "<worksheet", "<!DOCTYPE a []><worksheet"),
            "has a DTD",
        ),
    ],
    ids=["repeats", "spaces", "shared", "elements", "entities"],
)
def test_what_expands_past_a_limit_is_refused(make, message):
    with pytest.raises(BrokenFile, match=message):
        read(make(), SCHEMA, "xlsx")


@pytest.mark.parametrize(
    ("limit", "kind", "message"),
    [
        ("package.MOST_BYTES", "xlsx", "unpacked"),
        ("package.MOST_BYTES", "ods", "unpacked"),
        ("xls.MOST_XLS_BYTES", "xls", "it is an .xls"),
        ("reader.MOST_CELLS", "xlsx", "cells by row 3"),
        ("reader.MOST_CHARACTERS", "xlsx", "its cells have over"),
    ],
)
def test_each_limit_holds(monkeypatch, limit, kind, message):
    monkeypatch.setattr(f"icefeed.formats.workbooks.{limit}", 5)
    with pytest.raises(BrokenFile, match=f"{message}.*save the sheet as CSV"):
        read(workbook([*ROWS, [2, "yz"]], kind), SCHEMA, "xlsx")
