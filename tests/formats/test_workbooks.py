"""Workbooks as people keep them."""

import gzip
import io
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest

from icefeed.errors import BrokenFile
from tests.support.reading import read, schema_of
from tests.support.workbooks import KINDS, Formatted, edited, workbook

PRICES = schema_of(item_no="int", name="string", price="decimal(8,2)")
HEADER, ROWS = ["Item\nNo", "Name", "Price"], [[1, "Anvil", 120], [2, "Two\nlines", 4.5]]
SHEET = "xl/worksheets/sheet1.xml"


def prices(rows, kind="xlsx", schema=PRICES, **options):
    return read(workbook(rows, kind), schema, "xlsx", **options)


def column(values, kind="xlsx", **how):
    return workbook([["id", "v"], *enumerate(values)], kind, **how)


def cells(values, type_, kind="xlsx"):
    return loaded(column(values, kind), type_)


def loaded(data, type_):
    """Each value of the column `v`, or the code of its reject."""
    got = read(data, schema_of(id="int", v=type_), "xlsx")
    by_id = {row["id"]: row["v"] for row in got.rows}
    by_id |= {reject.record.line - 2: reject.cause.code for reject in got.rejects}
    return [by_id[at] for at in range(len(by_id))]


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


def test_an_error_that_is_new_or_translated_is_no_text():
    newer = edited(column(["a", "#REF!"]), SHEET, "#REF!", "#BUSY!")
    assert loaded(newer, "string") == ["a", "error_cell"]
    german = column(["#NV", "#WERT!"], "ods")
    assert loaded(german, {"type": "string", "null_values": ["#NV"]}) == [None, "error_cell"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_formula_that_was_never_computed_is_no_null(kind):
    assert cells([1, "=A2+1"], "int", kind) == [1, "error_cell"]


def with_results(*results):
    """A formula for each result, in a workbook that asks to be calculated when it is opened."""
    data = column([f"={at}*A2" for at in range(len(results))])
    for at, result in enumerate(results):
        data = edited(data, SHEET, f"{at}*A2</f><v></v>", f"{at}*A2</f><v>{result}</v>")
    return data


def test_the_zero_that_stands_in_for_a_result_is_rejected():
    assert loaded(with_results(0, 0), "int") == ["error_cell", "error_cell"]
    spilled = edited(column(["=A2:A3", 0, 0]), SHEET, "<f>", '<f t="array" ref="B2:B3">')
    spilled = edited(spilled, SHEET, "<v></v>", "<v>0</v>")
    assert loaded(spilled, "int") == ["error_cell", "error_cell", 0]


def test_a_zero_that_was_computed_loads():
    saved_by_excel = edited(with_results(0, 0), "xl/workbook.xml", 'fullCalcOnLoad="1"', "")
    assert loaded(saved_by_excel, "int") == [0, 0]
    assert loaded(with_results(0, 15), "int") == [0, 15]
    assert cells([0], "int") == [0]


def test_a_formula_that_gave_empty_text_is_null():
    data = edited(column(['=""']), SHEET, '<c r="B2">', '<c r="B2" t="str">')
    assert loaded(data, "int") == [None]
    data = edited(column(["=X"], "ods"), "content.xml", 'X"/>', 'X"><text:p/></table:table-cell>')
    assert loaded(data, "int") == [None]


@pytest.mark.parametrize("kind", KINDS)
def test_a_duration_has_one_spelling(kind):
    spans = [timedelta(hours=hours) for hours in (8.5, 36, 288, -6)]
    assert cells(spans, "string", kind) == ["08:30:00", "36:00:00", "288:00:00", "-06:00:00"]


@pytest.mark.parametrize("kind", ["xlsx", "xls"])
def test_a_number_format_says_what_a_number_is(kind):
    expected = [
        (Formatted(-0.25, "h:mm"), "-06:00:00"),
        (Formatted(1.5, "h:mm"), "36:00:00"),
        (Formatted(0.5, "mm:ss.00"), "12:00:00"),
        (Formatted(46027.5, "h:mm AM/PM"), "2026-01-05T12:00:00"),
        (Formatted(46027, "[$-407]mmmm"), "2026-01-05"),
        (Formatted(46027, 'yyyy"年"m"月"d"日";@'), "2026-01-05"),
        (Formatted(20260105, "yyyy-mm-dd"), "20260105"),
        (Formatted(3000000, "yyyy-mm-dd"), "3000000"),
        (Formatted(120, '0 "days"'), "120"),
        (Formatted(120, "#,##0.00 USD"), "120"),
        (Formatted(120, "[Red]General"), "120"),
        (Formatted(120, "0.00E+00"), "120"),
        (Formatted(120, "Standard"), "120"),
        (Formatted(120, "0 hrs"), "120"),
        (Formatted(46027, "yyyy-mm-dd 00:00:00"), "2026-01-05"),
    ]
    assert cells([cell for cell, _ in expected], "string", kind) == [text for _, text in expected]


def test_days_before_march_1900_are_counted_as_their_writer_does():
    early = [date(1890, 5, 1), date(1900, 1, 1), date(1900, 2, 28), date(1900, 3, 1)]
    assert cells(early, "date") == cells(early, "date", "ods") == early
    moment = datetime.fromisoformat("1899-07-04T10:30")
    assert cells([moment], "timestamp_ntz") == [moment]
    no_days = [Formatted(60, "yyyy-mm-dd"), Formatted(0, "yyyy-mm-dd")]
    assert cells(no_days, "string") == ["error_cell", "error_cell"]
    assert cells(no_days, {"type": "date", "null_values": ["#DAY 0!"]}) == ["error_cell", None]

    def saved_by(program):
        version = f'<fileVersion appName="{program}"/><workbookPr'
        return edited(column(early), "xl/workbook.xml", "<workbookPr", version)

    assert loaded(saved_by("Calc"), "date")[:2] == [early[0], date(1899, 12, 31)]
    assert loaded(saved_by("xl"), "date") == ["error_cell", *early[1:]]
    assert cells(early, "date", "xls") == ["error_cell", *early[1:]]
    assert cells(["1890-05-01"], "date", "xls") == early[:1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_serial_number_counts_from_its_workbooks_first_day(kind):
    day = date(2026, 1, 5)
    as_serial = {"type": "date", "format": "excel"}
    data = column([day, 44565, "44565"], kind, is_1904=True)
    assert loaded(data, as_serial) == [day, day, "ambiguous"]
    assert cells([46027, "46027"], as_serial, kind) == [day, day]

    kept = read(data, schema_of(id="int", v="date"), "xlsx").kept()
    assert read(data, schema_of(id="int", v=as_serial), "xlsx", kept=kept).column("v") == [day]


def test_text_comes_as_the_cell_shows_it():
    runs = '<r><t>a_x000D_b</t></r><r><t xml:space="preserve"> _x005F_x0041_</t></r>'
    guide = '<rPh sb="0" eb="1"><t>guide</t></rPh>'
    data = edited(column(["rich"]), SHEET, "<t>rich</t>", runs + guide)
    assert loaded(data, "string") == ["a\rb _x0041_"]
    spaced = '<text:p>a<text:s text:c="2"/><text:span>b</text:span><text:tab/></text:p><text:p/>'
    comment = "<office:annotation><text:p>ask Al</text:p></office:annotation>"
    data = edited(column(["rich"], "ods"), "content.xml", "<text:p>rich</text:p>", comment + spaced)
    assert loaded(data, "string") == ["a  b\t\n"]


def test_a_zero_in_the_margin_is_not_dropped():
    rows = [[None, *HEADER], *([None, at, "a", 1] for at in range(1100)), [0, 7, "b", 1]]
    assert prices(rows).rejected == [(1102, None)]


@pytest.mark.parametrize("with_text", [True, False])
def test_a_reject_has_its_row_and_loads_again(with_text):
    data = workbook([["Title"], [None, *HEADER], [None, *ROWS[1]], [None, 3, "Bit", 0.125]])
    got = read(data, PRICES, "xlsx")
    assert got.rejected == [(4, "price")]
    wider = schema_of(item_no="int", price="decimal(8,3)", name="string")
    again = read(data, wider, "xlsx", kept=got.kept(with_text))
    assert again.rows == [{"item_no": 3, "price": Decimal("0.125"), "name": "Bit"}]
    assert read(data, wider, "csv", kept=got.kept()).rejected == [(4, "price")]


def test_workbooks_may_be_packed():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.xlsx", workbook(ROWS[:1]))
        archive.writestr("b.xls.gz", gzip.compress(workbook(ROWS[1:], "xls")))
    assert read(out.getvalue(), PRICES, "xlsx").column("item_no") == [1, 2]


def test_a_password_is_named():
    part = "META-INF/manifest.xml"
    end = "</manifest:manifest>"
    ods = edited(workbook(ROWS, "ods"), part, end, f"<manifest:encryption-data/>{end}")
    old = workbook(ROWS, "xls")
    xlsx = old.replace(
        *(name.encode("utf-16-le") for name in ("Workbook" + 8 * "\0", "EncryptedPackage"))
    )
    xls = old.replace(b"\xe1\x00\x02\x00\xb0\x04", b"\x2f\x00\x02\x00\x01\x00", 1)  # FILEPASS
    for data in (ods, xlsx, xls):
        with pytest.raises(BrokenFile, match="it needs a password; save it without one"):
            read(data, PRICES, "xlsx")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_or_cut_off_says_so(kind):
    with pytest.raises(BrokenFile, match=r"set source\.file\.format = xlsx"):
        read(workbook(ROWS, kind), PRICES, "csv")
    with pytest.raises(BrokenFile, match="upload"):
        read(workbook(ROWS, kind)[:1500], PRICES, "xlsx")
    with pytest.raises(BrokenFile, match="it is no workbook"):
        read("<html><table>", PRICES, "xlsx")
