"""What Postgres and MySQL export. The samples are as the two programs wrote them."""

from datetime import UTC, datetime
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from tests.support.reading import read, schema_of

NOTES = schema_of(id="int", note="string")
ONE = schema_of(note="string")


def tuples(result):
    assert result.rejects == []
    return [tuple(row.values()) for row in result.rows]


@pytest.mark.parametrize("header", ["", "id\tnote\n"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"\N", None),
        (r"\\N", r"\N"),
        ("", ""),
        ("NULL", "NULL"),
        (" a, b ", " a, b "),
        ('"just a string"', '"just a string"'),
        (r"a\tb\nc\rd\\e\bf\fg\vh", "a\tb\nc\rd\\e\bf\fg\vh"),
        (r"\101\x42\303\251\Z\xg", "ABéZxg"),
        ("end\\\\", "end\\"),
        ("end\x1a", "end\x1a"),
    ],
)
def test_postgres_text_gives_each_value_back(header, written, value):
    text = f"{header}1\ta\n2\t{written}\n"
    assert tuples(read(text, NOTES, "csv", dialect="postgres")) == [(1, "a"), (2, value)]


TYPED = schema_of(
    ok="boolean",
    data="binary",
    doc="json",
    at="timestamp",
    tags={"type": "array", "items": "string"},
    grid={"type": "array", "items": {"type": "array", "items": "int"}},
)
TEXT = (
    't\t\\\\x00ff\t"a string"\t2026-01-05 10:00:00+01\t'
    '{a,"b \\\\"c\\\\"",NULL,"NULL",""}\t{{1,2}}\n'
    "f\t\\\\x\tnull\t1890-01-01 00:53:28+00:53:28\t{}\t\\N\n"
)
CSV = (
    't,\\x00ff,"""a string""",2026-01-05 10:00:00+01,"{a,""b \\""c\\"""",NULL,""NULL"",""""}",'
    '"{{1,2}}"\nf,\\x,null,1890-01-01 00:53:28+00:53:28,{},\n'
)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TEXT, {"dialect": "postgres"}),
        (CSV, {"dialect": "postgres", "quote": '"'}),
        (CSV, {"null_values": ()}),
    ],
)
def test_postgres_types_load_from_either_format(text, options):
    assert tuples(read(text, TYPED, "csv", **options)) == [
        (
            True,
            b"\0\xff",
            '"a string"',
            datetime(2026, 1, 5, 9, tzinfo=UTC),
            ["a", 'b "c"', None, "NULL", ""],
            [[1, 2]],
        ),
        (False, b"", "null", datetime(1890, 1, 1, tzinfo=UTC), [], None),
    ]


@pytest.mark.parametrize("array", ["[0:1]={1,2}", "{1,2", "{1,,2}", "{1}x", "{{1},{2}}"])
def test_an_array_that_would_change_is_rejected(array):
    schema = schema_of(id="int", tags={"type": "array", "items": "int"})
    assert read(f"1\t{array}\n", schema, "csv", dialect="postgres").rejected == [(1, "tags")]


@pytest.mark.parametrize("type_", ["date", "timestamp", "timestamp_ntz"])
@pytest.mark.parametrize(
    "far",
    ["infinity", "-infinity", "0044-03-15 BC", "0044-03-15 00:00:00+00 BC", "10000-01-01 00:00:00"],
)
def test_a_time_that_no_table_holds_is_rejected(type_, far):
    got = read(f"id,at\n1,{far}\n2,2026-01-05\n", schema_of(id="int", at=type_), "csv")
    assert (got.column("id"), [one.cause.code for one in got.rejects]) == ([2], ["out_of_range"])


MYSQL = schema_of(id="int", note="string", data="binary", doc="string")
MYSQL_ROWS = [
    (1, 'a\tb\nc\rd\\e"f,g\0h', b"\0\xff\n\\", '"just"'),
    (2, "", b"", None),
    (3, "NULL", b"\\N", "end\r"),
]


@pytest.mark.parametrize("block_bytes", [7, 4096])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (
            b'1\ta\\\tb\\\nc\rd\\\\e"f,g\\0h\t\\0\xff\\\n\\\\\t"just"\n2\t\t\t\\N\n'
            b"3\tNULL\t\\\\N\tend\r\n",
            {},
        ),
        (
            b'1,a\tb\nc\\\rd\\\\e"f\\,g\\0h,\\0\xff\n\\\\,"just"\r\n2,,,\\N\r\n'
            b"3,NULL,\\\\N,end\\\r\r\n",
            {"delimiter": ","},
        ),
        (
            b'"1","a\tb\\\nc\rd\\\\e\\"f,g\\0h","\\0\xff\\\n\\\\","\\"just\\""\n"2","","",\\N\n'
            b'"3","NULL","\\\\N","end\r"\n',
            {"delimiter": ",", "quote": '"'},
        ),
        (
            b'1,"a\tb\nc\\\rd\\\\e\\"f,g\\0h","\\0\xff\n\\\\","\\"just\\""\r\n2,"","",\\N\r\n'
            b'3,"NULL","\\\\N","end\\\r"\r\n',
            {"delimiter": ","},
        ),
    ],
    ids=["default", "commas and CRLF", "enclosed", "optionally enclosed"],
)
def test_mysql_text_gives_each_value_back(data, options, block_bytes, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    assert tuples(read(data, MYSQL, "csv", dialect="mysql", **options)) == MYSQL_ROWS


def test_mysql_without_an_escape_writes_the_word_null():
    got = read(
        '1,NULL\n2,"NULL"\n3,"\\N"\n', NOTES, "csv", dialect="mysql", delimiter=",", escape=""
    )
    assert got.column("note") == [None, "NULL", "\\N"]


def test_mysql_bytes_are_not_decoded_with_the_text():
    schema = schema_of(bit="binary", note="string", data="binary")
    got = read(b"\0\t\xe9\t\xe9\x81\n", schema, "csv", dialect="mysql", encoding="cp1252")
    assert tuples(got) == [(b"\0", "é", b"\xe9\x81")]


ESCAPES = {
    "postgres": {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"},
    "mysql": {"\\": r"\\", "\t": "\\\t", "\n": "\\\n", "\0": r"\0"},
}


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.none() | st.text('N.",\\\t\n\r é', max_size=4), min_size=2, max_size=2)),
    st.sampled_from(list(ESCAPES)),
    st.integers(1, 2),
    st.integers(5, 60),
)
def test_any_rows_come_back_however_the_file_is_cut(rows, dialect, width, block_bytes):
    rows = [("a", "b")[:width], *(tuple(row[:width]) for row in rows)]
    escapes = str.maketrans(ESCAPES[dialect])
    text = "".join(
        "\t".join(r"\N" if cell is None else cell.translate(escapes) for cell in row) + "\n"
        for row in rows
    )
    schema = schema_of(**dict.fromkeys("xy"[:width], "string"))
    with mock.patch.object(streams, "BLOCK_BYTES", block_bytes):
        assert tuples(read(text, schema, "csv", dialect=dialect)) == rows


@pytest.mark.parametrize(
    ("dialect", "end"), [("postgres", "2\tBo"), ("mysql", "2\tBo"), ("mysql", "2\ttwo\\\n")]
)
def test_an_export_that_was_cut_off_does_not_load_its_last_row(dialect, end):
    got = read(f"1\tAnn\n{end}", NOTES, "csv", dialect=dialect)
    assert (got.column("id"), got.rejected) == ([1], [(2, None)])
    assert read("", NOTES, "csv", dialect=dialect, kept=got.kept()).rows == []


def test_the_end_of_a_dump_is_no_row():
    assert read("a\n\\.\n", ONE, "csv", dialect="postgres").column("note") == ["a"]


@pytest.mark.parametrize("with_text", [True, False])
@pytest.mark.parametrize(
    ("dialect", "row", "note"),
    [
        ("postgres", "x\ta\\nb\\\\", "a\nb\\"),
        ("mysql", "x\ta\\\nb\r", "a\nb\r"),
        ("mysql", "x\t", ""),
    ],
)
def test_retry_reads_a_reject_in_its_dialect(dialect, row, note, with_text):
    text = f"1\ta\n{row}\n"
    got = read(text, NOTES, "csv", dialect=dialect)
    assert got.rejected == [(2, "id")]
    wider = schema_of(id="string", note="string")
    again = read(text, wider, "csv", dialect=dialect, kept=got.kept(with_text))
    assert tuples(again) == [("x", note)]


def test_retry_keeps_a_row_that_is_an_empty_line():
    got = read("1\n\n", schema_of(note="int"), "csv", dialect="postgres")
    assert got.rejected == [(2, "note")]
    assert read("", ONE, "csv", dialect="postgres", kept=got.kept()).column("note") == [""]


@pytest.mark.parametrize("with_text", [True, False])
@pytest.mark.parametrize(
    ("remedy", "note"),
    [
        ({"dialect": "postgres"}, None),
        ({"null_values": (r"\N",)}, None),
        ({"null_values": ()}, r"\N"),
    ],
)
def test_a_null_mark_in_a_string_is_rejected_until_the_config_explains_it(remedy, note, with_text):
    text = 'id\tnote\n1\t\\N\n\\N\t"\\N"\n'
    got = read(text, NOTES, "csv")
    assert (got.rows, got.rejected) == ([{"id": None, "note": r"\N"}], [(2, "note")])
    assert all(key in got.rejects[0].cause.reason for key in ("csv.dialect", "csv.null_values"))
    assert tuples(read(text, NOTES, "csv", kept=got.kept(with_text), **remedy)) == [(1, note)]


def test_an_export_with_commas_fails_until_they_are_named():
    with pytest.raises(BrokenFile, match=r"set source\.file\.csv\.delimiter"):
        read("1,a\n", NOTES, "csv", dialect="mysql")
    assert tuples(read("1,a\n", NOTES, "csv", dialect="mysql", delimiter=",")) == [(1, "a")]


@pytest.mark.parametrize("block_bytes", [3, 4096])
@pytest.mark.parametrize(
    ("rows", "options", "notes"),
    [
        ('\na\n""\n \n\n', {"dialect": "postgres", "quote": '"'}, [None, "a", "", " ", None]),
        ("a\r\n\r\nb\r\n", {"null_values": ("",)}, ["a", None, "b"]),
        ("a\n# no row\n\nb\n", {"comment": "#", "null_values": ("",)}, ["a", None, "b"]),
    ],
)
def test_a_blank_line_is_a_null_in_one_column_if_the_config_says_so(
    rows, options, notes, block_bytes, monkeypatch
):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    assert read(f"note\n{rows}", ONE, "csv", **options).column("note") == notes


def test_other_blank_lines_in_one_column_are_passed_over_with_a_note():
    got = read("note\na\n\nb\n\n", ONE, "csv")
    (note,) = got.notes
    assert (got.column("note"), "csv.dialect" in note) == (["a", "b"], True)
    assert note.endswith(", not loaded: 2, from line 3")
    assert read("note\r\r\na\r\r\n", ONE, "csv").notes == []


def test_a_new_column_without_a_header_does_not_fill_a_field_from_the_path():
    schema = schema_of(_c0="int", dt="date")
    got = read("1\t2020-02-02\n", schema, "csv", name="dt=2026-01-05/a", dialect="postgres")
    assert (got.rows, got.rejected) == ([], [(1, None)])


def test_a_databases_numbers_have_one_reading():
    got = read("12.000\n1,234\n", schema_of(n="int"), "csv", dialect="postgres")
    assert (got.column("n"), got.rejected) == ([12], [(2, "n")])


def test_rebuild_mends_the_rows_that_loaded_before_the_dialect_was_named(feed):
    feed.set("source.file.format = csv", "source.schema = infer")
    feed.write("a", "id\tnote\tok\ttags\n1\ta\\tb\tt\t{1}\n2\t\\N\tf\t{}\n3\t\tf\t{2,3}\n")
    assert feed.run().rows_rejected == 1
    feed.rebuild("source.file.csv.dialect=postgres")
    assert feed.by_id("note", "ok", "tags") == {
        1: ("a\tb", True, [1]),
        2: (None, False, []),
        3: ("", False, [2, 3]),
    }
