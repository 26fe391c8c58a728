import csv
import gzip
import io
from datetime import date
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.csv.dialect import Dialect
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count

SCHEMA = schema_of(id="int", name="string")
ANN = [{"id": 1, "name": "Ann"}]


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,Ann\n",
        "name,id\nAnn,1",
        '\ufeff"ID", Name \r\n1,"Ann"\r\n\r\n',
        "\nid,name\r1,Ann\r",
        "id;name\n1;Ann\n",
        "id\tname\n1\tAnn\n",
        "extra,id,name,\nx,1,Ann,\n",
        "ID,id,name\n9,1,Ann\n",
        gzip.compress(b"id,name\n1,Ann\n", mtime=0),
        "sep=;\r\nid;name\r\n1;Ann\r\n",
        "id name\n1 Ann\n",
        "'id','name'\n'1','Ann'\n",
        'id, name\n1, "Ann"\n',
        "id  | name\n1   | Ann \n",
        "Customers,\nAs of today\n,\nid,name\n1,Ann\n,\n  \n",
        "Customers, by id\n\nid;name\n1;Ann\n",
        "id,name,,\n1,Ann\n",
        "id,name\n1,Ann,,\n",
        "id,name\nid,name\n1,Ann\n",
        "I D,NA_ME\n1,Ann\n",
        *("id\tname\r\n1\tAnn".encode(name) for name in ("utf-16", "utf-32")),
    ],
)
@pytest.mark.parametrize("header", [True, None])
def test_columns_are_matched_by_name_in_each_file(text, header):
    assert read(text, SCHEMA, "csv", header=header).rows == ANN


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1,Ann\n", {"header": False}),
        ("1,Ann\n", {}),
        ("1|Ann\n", {}),
        ("1:Ann\n", {"delimiter": ":"}),
        ("1,Ann,\n", {}),
        ('x,"y\nz\n1,Ann\n', {"skip_rows": 2}),
        ('# a " in a comment\n1,Ann\n#2,Bob', {"comment": "#"}),
        ("1,Ann\nTOTAL,1\n\n", {"trailer": r"TOTAL,\d+"}),
        ("1,~Ann~\n", {"quote": "~"}),
        ("a,b\n1,Ann\n", {"header": True, "by_position": True}),
    ],
)
def test_columns_can_go_by_position(text, options):
    assert read(text, SCHEMA, "csv", **options).rows == ANN


def test_a_short_first_row_is_no_title_without_a_header_below_it():
    schema = schema_of(a="string", b="string")
    result = read("Ann,\nBob,Lee\n", schema, "csv", by_position=True, has_queue=True)
    assert result.column("a") == ["Ann", "Bob"]


def test_what_is_detected_or_passed_over_is_noted():
    text = ";;Report\nid;name\n1;Ann\n\ufeffID;Name\n;\nEND\nPage 1\n".encode("utf-16")
    result = read(text, SCHEMA, "csv", trailer="END")
    assert (result.rows, result.rejects) == (ANN, [])
    assert sorted(result.notes) == [
        'delimiter: ";"',
        "encoding: utf-16-le",
        "rows that repeat the header, not loaded: 1, from line 4",
        "rows without a value, not loaded: 1, from line 5",
        "title, not loaded: 1 row, ';;Report'",
        "trailer, not loaded: 'END\\nPage 1'",
    ]


def test_a_row_below_the_trailer_is_no_footer():
    with pytest.raises(BrokenFile, match="incomplete"):
        read("id,name\n1,Ann\nEND\n2,Bob\n", SCHEMA, "csv", trailer="END")


@pytest.mark.parametrize(
    "title",
    [
        "Spend report,,\n,,\n",
        '"Spend\nreport",,\n',
        "".join(f"key {n},value\n" for n in range(70)),
    ],
    ids=["padded", "two lines", "many pairs"],
)
@pytest.mark.parametrize("first", ["int", "string"])
@pytest.mark.parametrize("by_position", [True, False])
def test_a_title_is_not_taken_for_the_header(title, first, by_position):
    schema = schema_of(line=first, merchant="string", amount="string")
    header = "No,Shop,Sum" if by_position else "Line,Merchant,Amount"
    result = read(
        f"{title}{header}\n1,Acme,5.5\n", schema, "csv", header=True, by_position=by_position
    )
    assert (result.column("merchant"), result.rejects) == (["Acme"], [])


def test_skip_rows_counts_rows_as_a_spreadsheet_shows_them():
    assert read('"two\nlines",x\n\n1,Ann\n', SCHEMA, "csv", skip_rows=2).rows == ANN


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1,'Acme, Ltd.'\n2,'Bo'\n", ["Acme, Ltd.", "Bo"]),
        ("id;name\n1;'Acme'\n2;\n", ["Acme", None]),
        ("1,'Acme'\n2,Bo\n", ["'Acme'", "Bo"]),
        ("1,'tis\n2,O'Neil\n", ["'tis", "O'Neil"]),
    ],
)
def test_single_quotes_count_if_they_surround_every_text(text, names):
    assert read(text, SCHEMA, "csv").column("name") == names


def test_with_only_strings_an_unknown_first_row_is_in_doubt_unless_a_queue_is_read():
    schema, text = schema_of(a="string", b="string"), "Country,2025\nNorway,7\n"
    with pytest.raises(BrokenFile, match=r"set source\.file\.header"):
        read(text, schema, "csv")
    assert read(text, schema, "csv", header=True, by_position=True).column("a") == ["Norway"]
    assert read(text, schema, "csv", has_queue=True).column("a") == ["Country", "Norway"]


def test_mysql_leaves_a_carriage_return_in_a_value():
    result = read(b"1\ta\r\\\nb\n2\tc\rd\n", SCHEMA, "csv", quote="", escape="\\")
    assert result.column("name") == ["a\r\nb", "c\rd"]


def test_a_field_from_the_path_takes_no_position():
    schema = schema_of(dt="date", id="int")
    result = read("1\n", schema, "csv", name="dt=2026-01-05/f.csv", header=False)
    assert result.rows == [{"dt": date(2026, 1, 5), "id": 1}]


def test_lacking_and_extra_columns_are_noted():
    result = read("id,extra\n1,x\n", SCHEMA, "csv", header=True, missing_fields="allow")
    assert result.rows == [{"id": 1, "name": None}]
    assert (result.found.present_fields, result.found.unknown_fields) == ({"id"}, {"extra"})


def test_only_a_quoted_string_can_be_empty():
    assert read('id,name\n2,\n"",""\nNULL,NULL', SCHEMA, "csv").rows == [
        {"id": 2, "name": None},
        {"id": None, "name": ""},
        {"id": None, "name": "NULL"},
    ]
    result = read("id,name\n-,x\n1,-\nNULL,y", SCHEMA, "csv", null_values=("-",))
    assert (result.column("name"), result.rejected) == (["x", None], [(4, "id")])


def test_sparks_backslash_is_an_escape_inside_quotes_only():
    result = read('id,name\n1,"say \\"hi\\", \\\\"\n2,C:\\dir\n', SCHEMA, "csv")
    assert result.column("name") == ['say "hi", \\', "C:\\dir"]
    assert read('id,name\n1,"C:\\"\n2,"D:\\"\n', SCHEMA, "csv").column("name") == ["C:\\", "D:\\"]
    assert read('id,name\n1,"5\n', SCHEMA, "csv", quote="").column("name") == ['"5']


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Müller €", "cp1252"), ("Привет", "cp1251"), ("Gdańsk", "cp1250"), ("表示", "cp932")],
)
@pytest.mark.parametrize("format_", ["csv", "json"])
@pytest.mark.parametrize("keeps_text", [True, False])
def test_a_code_page_costs_its_rows_until_it_is_named(name, encoding, format_, keeps_text):
    lines = {"csv": "id,name\n1,Ann\n2,%s\n", "json": '{"id":1,"name":"Ann"}\n{"id":2,"name":"%s"}'}
    data = (lines[format_] % name).encode(encoding)
    first = read(data, SCHEMA, format_)
    assert (first.rows, "source.file.encoding" in first.rejects[0].cause.reason) == (ANN, True)
    again = read(data, SCHEMA, format_, kept=first.kept(keeps_text), encoding=encoding)
    assert again.rows == [{"id": 2, "name": name}]
    assert read(data, SCHEMA, format_, encoding=encoding).column("name") == ["Ann", name]


def test_a_byte_that_the_named_code_page_lacks_costs_its_row_only():
    result = read(b"id,name\n1,Ren\xe9\n2,\x81\n", SCHEMA, "csv", encoding="cp1252")
    assert (result.column("name"), result.rejected) == (["René"], [(3, "name")])


@pytest.mark.parametrize("damage", [b"\xff", b"\xff\xfe", b"\x81"])
def test_a_damaged_byte_in_ascii_text_is_not_taken_for_a_code_page(damage):
    result = read(b"id,name\n1,Ann\n2,B" + damage, SCHEMA, "csv")
    assert (result.rows, result.rejected) == (ANN, [(3, "name")])


def test_ragged_rows_are_filled_up_and_their_extra_cells_are_new_fields():
    result = read("1\n2,Bob,x\n", SCHEMA, "csv", is_ragged=True, new_fields="rescue")
    assert (result.column("name"), result.rescued) == ([None, "Bob"], [None, {"_c2": "x"}])


def test_a_stray_delimiter_does_not_pass_for_an_empty_column_at_the_end():
    schema = schema_of(id="int", name="string", note="string")
    assert read("id,name,note\n1,a,\n2,b,\n3,Smith,Jo,\n", schema, "csv").rejected == [(4, None)]


def test_a_file_without_its_trailer_is_incomplete():
    with pytest.raises(BrokenFile, match=r"last line \('2,B'\) does not match .*incomplete"):
        read("id,name\n1,Ann\n2,B", SCHEMA, "csv", trailer="END")


PRICES = schema_of(price="double", count="int", day="date")


@pytest.mark.parametrize(
    ("rows", "options", "prices"),
    [
        ("1,5;\n1.234;\n1.234.567,25;", {}, [1.5, 1234, 1234567.25]),
        ("1,234;\n2.5;\n1 000.5;\n1'000;", {}, [1234, 2.5, 1000.5, 1000]),
        ("1,234;\n0,5;", {}, [1.234, 0.5]),
        ("(1,5);\n2,5-;", {}, [-1.5, -2.5]),
        ("7-;", {}, [-7]),
        ("1,234;1,000,000", {}, [1234]),
        ("1,234;", {"decimal": ","}, [1.234]),
        ("1,234;", {"decimal": "."}, [1234]),
        ("1,234;\n7;", {}, [7]),
        ("1.234;\n7;", {}, [7]),
        ("1.5;\n7;", {"decimal": ","}, [7]),
    ],
)
@pytest.mark.parametrize("block_bytes", [9, 1000])
def test_a_number_with_two_readings_is_settled_by_the_file_or_refused(
    rows, options, prices, block_bytes, monkeypatch
):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    result = read("price;count\n" + rows, PRICES, "csv", **options)
    assert result.column("price") == prices
    assert len(result.rejects) == rows.count("\n") + 1 - len(prices)
    assert all("source.file.csv.decimal" in reject.cause.reason for reject in result.rejects)


@pytest.mark.parametrize("block_bytes", [9, 1000])
def test_a_column_that_is_written_in_two_ways_loads_only_without_a_value_in_doubt(
    block_bytes, monkeypatch
):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    assert read("price;count\n1,5;\n2.5;\n1,234;x", PRICES, "csv").column("price") == [1.5, 2.5]
    with pytest.raises(BrokenFile, match="price is written in two ways"):
        read("price;count\n1,234;\n1,5;\n2.5;", PRICES, "csv")


def test_a_number_in_doubt_is_rescued_alone():
    result = read("price;count;day\n1,234;1.000;2026-01-05", PRICES, "csv", bad_rows="rescue")
    assert result.rescued == [{"price": "1,234", "count": "1.000"}]
    assert result.column("day") == [date(2026, 1, 5)]


def test_a_point_is_a_decimal_point_where_nothing_speaks_against_it():
    assert read("price,count\n1.234,1\n", PRICES, "csv").column("price") == [1.234]
    assert read("price,count\n1,1.000\n", PRICES, "csv").rejected == [(2, "count")]


@pytest.mark.parametrize(
    ("other", "month"), [("13/04/2026", 4), ("04/13/2026", 3), ("2026-04-13", None)]
)
def test_a_date_with_two_readings_is_settled_by_the_file_or_refused(other, month, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 9)
    result = read(f"day\n03/04/2026\n{other}\n", PRICES, "csv")
    assert [day.month for day in result.column("day")] == ([4] if month is None else [month, 4])
    assert result.rejected == ([(2, "day")] if month is None else [])


def test_a_nested_column_is_read_from_json_text():
    schema = schema_of(tags={"type": "array", "items": "int"})
    result = read('tags\n"[1,2]"\n[x]\n5\n', schema, "csv")
    assert (result.column("tags"), result.rejected) == ([[1, 2]], [(3, "tags"), (4, "tags")])


@pytest.mark.parametrize(
    ("text", "header", "message"),
    [
        ("a,b\n1,Ann\n", True, "no column of its header .*columns_by = position"),
        ("a,b\n1,Ann\n", None, "neither names the schema's columns nor fits them"),
        ("id,nmae\n1,Ann\n", None, "names only some .* source.file.header"),
        ("id,id\n1,2\n", True, "names 'id' twice"),
        ("Report,today\nid,name\n1,Ann\n", True, "source.file.csv.skip_rows"),
        pytest.param("id" + ",x" * 10_000, True, "over 10,000 columns", id="wide"),
        ('id,"name\n1,Ann\n', True, "in its first row, a quote is not closed"),
        (b"id,n\xe4me\n1,\xc3\xa9\n", True, "header is not UTF-8"),
    ],
)
def test_a_file_whose_columns_are_in_doubt_fails(text, header, message):
    with pytest.raises(BrokenFile, match=message):
        read(text, SCHEMA, "csv", header=header)


@pytest.mark.parametrize(
    ("line", "field", "reason"),
    [
        (b"x,Bob", "id", "'x' is not a number"),
        (b"9", None, "has 1 cell, not 2"),
        (b"9,Bob,more", None, "has 3 cells, not 2"),
        (b"9,B\xf6b", "name", "not UTF-8"),
        (b'9,"Bob', None, "a quote is not closed"),
        (b'9,"B"ob', None, "text follows it"),
    ],
)
def test_a_bad_row_is_rejected_alone_with_its_line(line, field, reason):
    result = read(
        b'id,name\n1,"two\nlines"\n\n' + line + b'\n2,"C\xc3\xa9"\n3,5" pipe\n', SCHEMA, "csv"
    )
    assert result.column("name") == ["two\nlines", "Cé", '5" pipe']
    (reject,) = result.rejects
    assert (reject.record.line, reject.record.text, reject.cause.field) == (5, line, field)
    assert reason in reject.cause.reason
    assert result.found.header == b"id,name"


@pytest.mark.parametrize("text", ["", "\n\n", "id,name", "\ufeff"])
def test_a_file_without_rows_is_no_error(text):
    result = read(text, SCHEMA, "csv")
    assert (result.rows, result.rejects) == ([], [])


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 99) | st.just("bad"), st.text('a,"\n\r é\ufeff', min_size=1))
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.integers(9, 80),
)
def test_what_pythons_writer_wrote_comes_back_however_it_is_cut(rows, ending, quoting, block_bytes):
    text = io.StringIO("", newline="")
    text.write("id,name" + ending)
    bad_lines = []
    for row in rows:
        if row[0] == "bad":
            bad_lines.append((len(text.getvalue().splitlines()) + 1, "id"))
        csv.writer(text, lineterminator=ending, quoting=quoting).writerow(row)
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        result = read(text.getvalue(), SCHEMA, "csv")
    assert [tuple(row.values()) for row in result.rows] == [r for r in rows if r[0] != "bad"]
    assert result.rejected == bad_lines


@settings(max_examples=seed_count(300))
@given(st.text('1x,"\n\r', max_size=40), st.integers(9, 20))
def test_any_text_gives_the_same_answer_however_it_is_cut(body, block_bytes):
    whole = read("id,name\n" + body, SCHEMA, "csv")
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        cut = read("id,name\n" + body, SCHEMA, "csv")
    assert cut.rows == whole.rows
    assert [reject.record for reject in cut.rejects] == [reject.record for reject in whole.rejects]
    kept = "".join(row["name"] or "" for row in whole.rows)
    assert kept.count("x") + sum(r.record.text.count(b"x") for r in whole.rejects) == body.count(
        "x"
    )


@settings(max_examples=seed_count(700))
@given(st.text('",\n\ra\\ ', max_size=10), st.sampled_from(["", "\\"]), st.booleans())
def test_paired_quotes_are_judged_as_the_pattern_judges_them(text, escape, is_padded):
    dialect, data = Dialect(escape=escape, is_padded=is_padded), f"{text}\n".encode()
    with mock.patch.object(Dialect, "_has_simple_quotes", return_value=False):
        expected = dialect.is_well_quoted(data)
    assert dialect.is_well_quoted(data) == expected
