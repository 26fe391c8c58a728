"""Which sheets of a workbook load, and which of their rows."""

import io
import zipfile
from datetime import date

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import members
from icefeed.formats.plan import Findings, FormatOptions
from icefeed.formats.workbooks.reader import WorkbookReader
from tests.support.reading import read, schema_of
from tests.support.workbooks import KINDS, edited, workbook

SALES = schema_of(region="string", amount="int")
HEADER = ["Region", "Amount"]
NORTH = ["North", 5]
SOUTH = ["South", 7]
READ_ME = [["About this report"], ["amount", "in euros"], ["Version", 3], ["Ask", "Al"]]


def regions(data, **options):
    got = read(data, SALES, "xlsx", **options)
    assert got.rejects == []
    return got.column("region")


@pytest.mark.parametrize("kind", KINDS)
def test_a_read_me_beside_the_data_is_noted(kind):
    data = workbook(READ_ME, kind, Empty=[], Sales=[["Title"], HEADER, NORTH], hidden=[HEADER])
    got = read(data, SALES, "xlsx")
    assert got.column("region") == ["North"]
    assert got.notes[:2] == [
        "hidden sheet, not loaded: 'hidden'",
        "sheet without the columns, not loaded: 'First'",
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("header", [[HEADER], [], [["Region", "Sum"]]], ids=str)
def test_a_sheet_that_may_be_more_of_the_data_is_not_left_out(kind, header):
    data = workbook([*header, SOUTH], kind, Sales=[HEADER, NORTH, NORTH])
    with pytest.raises(BrokenFile, match=r"\('Sales', 'First'\); set source.file.xlsx.sheet"):
        regions(data)
    assert regions(data, sheet="sales") == ["North", "North"]


@pytest.mark.parametrize("kind", KINDS)
def test_sheets_are_chosen_by_name_glob_or_position(kind):
    more = {
        "hidden": [HEADER, ["Secret", 0]],
        "Day 05": [HEADER, NORTH],
        "Day 06": [["Title"], HEADER[::-1], SOUTH[::-1]],
        "Day 07": [],
        "3": [HEADER, ["Named", 3]],
    }
    data = workbook([HEADER, ["West", 1]], kind, **more)
    assert regions(data, sheet="day *") == ["North", "South"]
    assert regions(data, sheet="*") == ["West", "North", "South", "Named"]
    assert regions(data, sheet="2") == ["North"]
    assert regions(data, sheet="3") == ["Named"]
    assert regions(data, sheet="hidden") == ["Secret"]
    for missing in ("Other", "Week*", "6", "0"):
        with pytest.raises(BrokenFile, match=r"it has no sheet .*, but 'First', 'Day 05'"):
            regions(data, sheet=missing)


def test_a_sheet_that_goes_on_with_other_gaps_is_not_left_out():
    data = workbook([HEADER, [None, 1], NORTH, NORTH], More=[[None, 2], [None, 3]])
    with pytest.raises(BrokenFile, match="several sheets"):
        regions(data)


def test_each_sheet_with_cells_has_its_own_trailer():
    data = workbook([HEADER, NORTH, ["End"]], Empty=[], Last=[HEADER, SOUTH, ["End"]])
    assert regions(data, sheet="*", trailer="End") == ["North", "South"]


def test_a_reject_names_its_sheet_and_archive():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.xlsx", workbook([HEADER, NORTH], Feb=[HEADER, ["South", "?"]]))
    got = read(out.getvalue(), SALES, "xlsx", sheet="*")
    assert (got.members, got.rejected) == (["a.xlsx/Feb"], [(2, "amount")])


@pytest.mark.parametrize("keeps_text", ["true", "false"])
def test_the_rejects_of_several_sheets_are_retried(feed, keeps_text):
    feed.set('source.file { format = xlsx, xlsx.sheet = "*" }')
    feed.set(f"destination.rejects.keep_text = {keeps_text}")
    first = [["id", "note"], [1, "a"], [2**32, "b"]]
    second = [["Title"], [None, "note", "id"], [None, "c", 2**33], [None, "d", 4]]
    feed.write("a.xlsx", workbook(first, Second=second))
    feed.run()
    assert sorted(feed.rejects("member", "line")) == [("First", 3), ("Second", 3)]
    feed.set("source.schema = [{ name: id, type: bigint }, { name: note, type: string }]").retry()
    assert feed.by_id("note") == {1: "a", 2**32: "b", 2**33: "c", 4: "d"}
    assert feed.rejects("line") == []


@pytest.mark.parametrize("trailer", [None, "Sum"])
def test_the_totals_row_of_a_table_is_no_data(trailer):
    data = workbook([HEADER, NORTH, SOUTH, ["Sum", 6]], tables=[("A1:B4", 1)])
    got = read(data, SALES, "xlsx", trailer=trailer)
    assert (got.column("region"), got.rejects) == (["North", "South"], [])
    kind = "trailer, not loaded: " if trailer else "total, not loaded: row 4, "
    assert got.notes == [f"{kind}'Sum 6'"]


def test_a_table_keeps_its_rows_beside_the_totals_of_another():
    rows = [["Rate", None, *HEADER], [1, None, *NORTH], [1, None, *SOUTH]]
    assert regions(workbook(rows, tables=[("A1:A3", 1), ("C1:D3", 0)])) == ["North", "South"]


@pytest.mark.parametrize(
    ("kind", "total"),
    [
        ("xlsx", "=SUM(B2:B3)"),
        ("xlsx", "=ROUND(SUM(B2:B3),2)"),
        ("xlsx", "=SUBTOTAL(9,$B$2:$B$3)"),
        ("ods", "=SUM([.B2:.B3])"),
    ],
)
def test_a_row_that_only_sums_those_above_is_rejected(kind, total):
    data = workbook([HEADER, NORTH, SOUTH, ["Both", total], ["West", 1]], kind)
    got = read(data, SALES, "xlsx")
    assert (got.column("region"), got.rejected) == (["North", "South", "West"], [(4, None)])
    assert read(data, SALES, "xlsx", kept=got.kept()).rejected == [(4, None)]


def test_a_header_whose_names_are_not_used_is_quoted():
    got = read(workbook([["Area", "Sum"], NORTH]), SALES, "xlsx", by_position=True, header=True)
    assert got.column("region") == ["North"]
    assert got.notes == ["""header, names not used: '["Area", "Sum"]'"""]


def computed(data, result):
    return edited(data, "xl/worksheets/sheet1.xml", "<v></v>", f"<v>{result}</v>")


def test_the_trailer_says_whether_a_sum_is_data():
    data = computed(workbook([HEADER, NORTH, SOUTH, ["Both", "=SUM(B2:B3)"]]), 12)
    assert regions(data, trailer="Both") == ["North", "South"]
    assert regions(data, trailer="") == ["North", "South", "Both"]


@pytest.mark.parametrize("count", [3, 103])
def test_rows_that_a_formula_numbers_are_data(count):
    rows = [[name, f"=SUBTOTAL({count},B$1:B{at})"] for at, name in enumerate("ab", 1)]
    assert regions(computed(workbook([HEADER, *rows]), 1)) == ["a", "b"]


def test_a_row_with_another_sum_or_a_number_of_its_own_is_data():
    rows = [[*HEADER, "n"], NORTH, ["Running", "=SUM(C2:C2)"], ["Own", "=SUM(B2:B3)", 1]]
    assert read(workbook(rows), SALES, "xlsx").rejected == [(3, "amount"), (4, "amount")]


def test_what_stands_apart_below_a_table_is_no_data():
    rows = [HEADER, NORTH, ["Appended", 1], [], ["Source: ERP"], ["Target", 90]]
    data = workbook(rows, tables=[("A1:B2", 0)])
    got = read(data, SALES, "xlsx")
    assert (got.column("region"), got.rejected) == (["North", "Appended"], [(5, None), (6, None)])
    assert read(data, SALES, "xlsx", kept=got.kept()).rejected == got.rejected

    assert regions(data, trailer="Source") == ["North", "Appended"]
    assert regions(workbook(rows, tables=[("A1:B6", 0)]))[-1] == "Target"


def test_a_table_beside_or_below_the_data_does_not_hide_it():
    rows = [HEADER, NORTH, [], HEADER, SOUTH]
    assert regions(workbook(rows, tables=[("A4:B5", 0)])) == ["North", "South"]
    assert regions(workbook(rows, tables=[("A1:B2", 0), ("A4:B5", 0)])) == ["North", "South"]
    rows = [[*HEADER, None, "Rate"], [*NORTH, None, 1], [], SOUTH]
    assert regions(workbook(rows, tables=[("D1:D2", 0)])) == ["North", "South"]


def test_a_table_shows_the_header_to_inference(feed):
    rows = [["Run on", date(2026, 1, 5)], ["id", "2025"], [1, 2], [2, 3]]
    feed.set("source { schema = infer, file.format = xlsx }")
    feed.write("a.xlsx", workbook(rows, tables=[("A2:B4", 0)]))
    feed.run()
    assert feed.by_id("2025") == {1: 2, 2: 3}


def sample(data, **options):
    """The values of each row, as inference sees them."""
    reader = WorkbookReader(FormatOptions("xlsx", **options), None)
    chunks = [
        chunk
        for member in members(io.BytesIO(data), FormatOptions("xlsx"))
        for chunk in reader.chunks(member, (), Findings())
    ]
    assert not any(chunk.refused for chunk in chunks)
    return [list(chunk.values(at).values()) for chunk in chunks for at in range(chunk.length)]


def first_cells(data, **options):
    return [row[0] for row in sample(data, **options)]


@pytest.mark.parametrize("line", [2, 3, 5])
def test_data_that_goes_on_beside_a_table_is_no_title(line):
    rows = [[*HEADER], *([name, 1] for name in "abcdefgh")]
    rows[line - 1] += [None, "code", "rate"]
    rows[line] += [None, "x", 2]
    data = workbook(rows, tables=[(f"D{line}:E{line + 1}", 0)])
    assert first_cells(data) == list("abcdefgh")


def test_rows_above_a_table_that_could_be_data_need_skip_rows():
    data = workbook([HEADER, NORTH, SOUTH, ["code", "rate"], ["x", 1]], tables=[("A4:B5", 0)])
    with pytest.raises(BrokenFile, match="skip_rows to 3 for a title, or to 0"):
        sample(data)
    assert first_cells(data, skip_rows=3) == ["x"]
    assert first_cells(data, skip_rows=0) == ["North", "South", "code", "x"]


def test_an_empty_row_sets_a_title_off():
    data = workbook([["Report", "Sales"], ["Date", "Jan"], [], HEADER, NORTH, SOUTH])
    assert first_cells(data) == ["North", "South"]
    assert first_cells(workbook([HEADER, [], NORTH, [], SOUTH])) == ["North", "South"]


def test_a_title_of_several_rows_above_a_wider_table_is_no_data():
    rows = [["Report", "Sales"], ["By", "Al"], [], [*HEADER, "Note"], [*NORTH, "n"], [*SOUTH, "s"]]
    assert first_cells(workbook(rows, tables=[("A4:C6", 0)])) == ["North", "South"]


@pytest.mark.parametrize("above", [[], [["Title"]], [["name", "code"]]], ids=str)
def test_a_table_that_declares_no_header_keeps_its_first_row(above):
    cells = f"A{len(above) + 1}:B{len(above) + 3}"
    data = workbook([*above, ["a", "x"], ["b", "y"], ["c", "z"]], tables=[(cells, 0)])
    data = edited(data, "xl/tables/table1.xml", 'headerRowCount="1"', 'headerRowCount="0"')
    assert first_cells(data) == ["a", "b", "c"]


def test_a_long_column_of_text_is_not_taken_for_a_read_me():
    addresses = [f"u{at}@example.org" for at in range(40)]
    data = workbook([["email"], *zip(addresses)], Info=[["created", "today"], ["by", "me"]])
    with pytest.raises(BrokenFile, match=r"set source\.file\.xlsx\.sheet"):
        sample(data)
    assert first_cells(data, sheet="First") == addresses
    assert first_cells(workbook([["Ask Al"]], Sales=[HEADER, NORTH])) == ["North"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_space_in_the_last_column_is_text(kind):
    data = workbook([["id", "v"], [1, " ", " "], [2, 5]], kind)
    assert read(data, schema_of(id="int", v="string"), "xlsx").column("v") == [" ", "5"]
    assert read(data, schema_of(id="int", v="int"), "xlsx").column("v") == [None, 5]


def test_a_space_among_numbers_makes_no_string(feed):
    feed.set("source { schema = infer, file.format = xlsx }")
    feed.write("a.xlsx", workbook([["id", "v"], [1, " "], [2, 5]]))
    feed.run()
    assert feed.by_id("v") == {1: None, 2: 5}


def test_another_document_is_no_empty_workbook():
    letter = edited(workbook([NORTH], "ods"), "content.xml", "office:spreadsheet", "office:text")
    with pytest.raises(BrokenFile, match="another kind of document"):
        regions(letter)
