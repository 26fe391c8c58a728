"""Workbooks as people keep them."""

import gzip
import io
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.workbooks import sheets
from tests.support.reading import read, schema_of
from tests.support.workbooks import KINDS, workbook

PRICES = schema_of(item_no="int", name="string", price="decimal(8,2)")
HEADER, ROWS = ["Item\nNo", "Name", "Price"], [[1, "Anvil", 120], [2, "Two\nlines", 4.5]]


def prices(rows, kind="xlsx", schema=PRICES, **options):
    return read(workbook(rows, kind), schema, "xlsx", **options)


def cells(values, type_, kind="xlsx"):
    rows = [["id", "v"], *enumerate(values)]
    got = prices(rows, kind, schema_of(id="int", v=type_))
    by_id = {row["id"]: row["v"] for row in got.rows}
    by_id |= {reject.record.line - 2: reject.cause.code for reject in got.rejects}
    return [by_id[at] for at in range(len(values))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        ROWS,
        [["Price list"], ["January", None], [], HEADER, *ROWS],
        [[], *([None, None, *row] for row in (HEADER, *ROWS))],
        [[None, *row] for row in ROWS],
        [HEADER, ROWS[0], [], [None, " "], HEADER, ROWS[1], []],
        [row[::-1] for row in (HEADER, *ROWS)],
        [HEADER, [*ROWS[0], None, "ask Al"], ["2", ROWS[1][1], "4,50"]],
    ],
    ids=range(8),
)
def test_the_same_rows_however_the_sheet_is_laid_out(kind, rows):
    got = prices(rows, kind)
    assert ([list(row.values()) for row in got.rows], got.rejects) == (ROWS, [])


@pytest.mark.parametrize("kind", KINDS)
def test_cells_keep_their_values(kind):
    day, moment = date(2026, 1, 5), datetime.fromisoformat("2026-01-05T13:45:10")
    assert cells([day, "2026-01-05", moment, 46027], "date", kind) == [
        day,
        day,
        "inexact",
        "bad_value",
    ]
    assert cells([moment], "timestamp_ntz", kind) == [moment]
    assert cells([7, 0.1 + 0.2, True, "007", day], "string", kind) == [
        "7",
        "0.3",
        "true",
        "007",
        "2026-01-05",
    ]
    assert cells([19.989999999999998, 0.125], "decimal(8,2)", kind) == [Decimal("19.99"), "inexact"]
    assert cells([1234567890123456, 1234567890123450], "bigint", kind) == [
        1234567890123456,
        "inexact",
    ]


def test_times_and_doubles():
    assert cells([time(8, 30), timedelta(hours=30, seconds=5)], "string") == [
        "08:30:00",
        "30:00:05",
    ]
    assert cells([1 / 3, 1e300], "double") == [1 / 3, 1e300]


def test_a_number_is_never_read_as_its_neighbours_text_is():
    assert cells(["1,5", 1.234, "2.500"], "double") == [1.5, 1.234, 2500]
    assert cells([1.5, "1,234"], "double") == [1.5, "ambiguous"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_is_a_bad_value_unless_its_field_takes_it_for_null(kind):
    assert cells(["a", "#DIV/0!"], "string", kind) == ["a", "error_cell"]
    assert cells(["#N/A", "#REF!"], {"type": "int", "null_values": ["#N/A"]}, kind) == [
        None,
        "error_cell",
    ]


def test_a_formula_that_was_never_computed_is_no_null():
    assert cells([1, "=A2+1"], "int") == [1, "error_cell"]


@pytest.mark.parametrize("with_text", [True, False])
def test_a_reject_has_its_row_and_loads_again(with_text):
    data = workbook([["Title"], [None, *HEADER], [None, *ROWS[1]], [None, 3, "Bit", 0.125]])
    got = read(data, PRICES, "xlsx")
    assert got.rejected == [(4, "price")]
    wider = schema_of(item_no="int", price="decimal(8,3)", name="string")
    again = read(data, wider, "xlsx", kept=got.kept(with_text))
    assert again.rows == [{"item_no": 3, "price": Decimal("0.125"), "name": "Bit"}]
    assert read(data, wider, "csv", kept=got.kept()).rejected == [(4, "price")]


@pytest.mark.parametrize("kind", KINDS)
def test_one_of_several_sheets_must_be_named(kind):
    assert len(read(workbook(ROWS, kind, Empty=[]), PRICES, "xlsx").rows) == 2
    data = workbook([["Notes"]], kind, Prices=ROWS)
    with pytest.raises(BrokenFile, match=r"\('Prices', 'First'\); set source.file.xlsx.sheet"):
        read(data, PRICES, "xlsx")
    assert len(read(data, PRICES, "xlsx", sheet="prices").rows) == 2
    with pytest.raises(BrokenFile, match="no sheet Other, but 'First', 'Prices'"):
        read(data, PRICES, "xlsx", sheet="Other")


def test_a_hidden_sheet_and_a_trailer_are_noted():
    data = workbook([HEADER, *ROWS, [], ["Total", None, 124.5]], hidden=[["lookup"]])
    got = read(data, PRICES, "xlsx", trailer="Total")
    assert (len(got.rows), got.rejects) == (2, [])
    assert got.found.notes == [
        "hidden sheet, not loaded: 'hidden'",
        "trailer, not loaded: 'Total 124.5'",
    ]


def test_workbooks_may_be_packed():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.xlsx", workbook(ROWS[:1]))
        archive.writestr("b.xls.gz", gzip.compress(workbook(ROWS[1:], "xls")))
    assert read(out.getvalue(), PRICES, "xlsx").column("item_no") == [1, 2]


def test_what_is_too_large_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(sheets, "CalamineWorkbook", None)
    with pytest.raises(BrokenFile, match="reaches to XFD1000, which is over 10,000,000 cells"):
        prices([*[[]] * 999, {"XFD": "stray"}])
    monkeypatch.setattr(sheets, "MOST_BYTES", 10_000)
    with pytest.raises(BrokenFile, match="unpacked; save the sheet as CSV"):
        prices(ROWS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_or_cut_off_says_so(kind):
    with pytest.raises(BrokenFile, match=r"set source\.file\.format = xlsx"):
        read(workbook(ROWS, kind), PRICES, "csv")
    with pytest.raises(BrokenFile, match="upload"):
        read(workbook(ROWS, kind)[:1500], PRICES, "xlsx")
    with pytest.raises(BrokenFile, match="it is no workbook"):
        read("<html><table>", PRICES, "xlsx")
