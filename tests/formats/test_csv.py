import csv
import gzip
import io
from datetime import date
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from tests.support.reading import read, schema_of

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
        gzip.compress(b"id,name\n1,Ann\n"),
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
        ("a,b\n1,Ann\n", {"header": True, "by_position": True}),
    ],
)
def test_columns_can_go_by_position(text, options):
    assert read(text, SCHEMA, "csv", **options).rows == ANN


def test_a_field_from_the_path_takes_no_position():
    schema = schema_of(dt="date", id="int")
    result = read("1\n", schema, "csv", name="dt=2026-01-05/f.csv", header=False)
    assert result.rows == [{"dt": date(2026, 1, 5), "id": 1}]


def test_lacking_and_extra_columns_are_noted():
    result = read("id,extra\n1,x\n", SCHEMA, "csv", header=True)
    assert result.rows == [{"id": 1, "name": None}]
    assert (result.found.present_fields, result.found.unknown_fields) == ({"id"}, {"extra"})


def test_only_a_quoted_string_can_be_empty():
    assert read('id,name\n,\n"",""\n1,NULL', SCHEMA, "csv").rows == [
        {"id": None, "name": None},
        {"id": None, "name": ""},
        {"id": 1, "name": "NULL"},
    ]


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
        ('id,"name\n1,Ann\n', True, "in its first row, a quote is not closed"),
        (b"id,n\xe4me\n1,Ann\n", True, "header is not UTF-8"),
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
    result = read(b'id,name\n1,"two\nlines"\n\n' + line + b'\n2,"Cy"\n3,5" pipe\n', SCHEMA, "csv")
    assert result.column("name") == ["two\nlines", "Cy", '5" pipe']
    (reject,) = result.rejects
    assert (reject.record.line, reject.record.text, reject.misfit.field) == (5, line, field)
    assert reason in reject.misfit.reason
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


@settings(max_examples=500)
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
