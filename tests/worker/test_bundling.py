"""Small files that are read together must give what each gives alone."""

import codecs
import gzip
import tempfile
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.formats.bundles import BundleReader
from icefeed.formats.plan import FormatOptions, Policy, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import Struct
from icefeed.storage.local import LocalStore
from icefeed.worker.receipts import TaskReceipt, combine_pieces
from icefeed.worker.rejects import REJECTS_SCHEMA, RejectRows
from icefeed.worker.tasks import Task
from icefeed.worker.work import Work
from tests.support.feed import lines_of
from tests.support.reading import schema_of
from tests.support.seeds import seed_count

INNER = {"type": "struct", "properties": [{"name": "n", "type": "int"}]}
DECLARED = schema_of(
    id="int",
    note="string",
    day="int",
    due="date",
    inner=INNER,
    items={"type": "array", "items": INNER},
)
OWN = [replace(field, fed=False) for field in (SOURCE_FILE, LOADED_AT, RESCUED)]
SCHEMA = Struct((*DECLARED.fields, *OWN))
JSON = FormatOptions("json")


def pieces_in(folder, contents):
    pieces = []
    for rank, (name, content) in enumerate(contents.items()):
        path = Path(folder, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        pieces.append(Piece(LocalStore().describe(str(path)), rank=rank))
    return pieces


def staged(folder, pieces, options=JSON, **policy):
    """The rows with their positions, the rejects, and each file's result."""
    plan = ReadPlan(options, SCHEMA, UTC, f"file://{folder}", Policy(**policy))
    work = Work(
        plan, LocalStore(), RejectRows(REJECTS_SCHEMA, "job", 1), (SOURCE_FILE, LOADED_AT), 1
    )
    rows, rejects, receipt = [], [], TaskReceipt("task")
    for kind, batch, positions in work.output(Task(tuple(pieces)), receipt):
        if kind == "rows":
            rows += zip(positions, batch.to_pylist(), strict=True)
        else:
            rejects += batch.select(["path", "line", "record"]).to_pylist()
    return rows, rejects, [combine_pieces([piece], plan) for piece in receipt.pieces]


@pytest.fixture
def read_alone(monkeypatch):
    names, parts = [], Reader.parts

    def watched(reader, piece, *rest):
        names.append(piece.file.name)
        return parts(reader, piece, *rest)

    monkeypatch.setattr(Reader, "parts", watched)
    return names


def test_ordinary_files_are_read_together_and_keep_their_own_findings(tmp_path, read_alone):
    contents = {
        "day=1/a": b'{"id":1,"note":"hi","more":1}\n{"id":2}',
        "day=2/b": gzip.compress(b'{"id":3,"items":[{"n":1,"x":2}]}\r\n'),
    }
    rows, _, (a, b) = staged(tmp_path, pieces_in(tmp_path, contents))
    assert read_alone == []
    found = [(row["id"], row["day"], row[SOURCE_FILE.name][-1]) for _, row in rows]
    assert found == [(1, 1, "a"), (2, 1, "a"), (3, 2, "b")]
    assert (a.rows_loaded, a.unknown_fields, a.missing_fields) == (
        2,
        ("more",),
        ("due", "inner", "items"),
    )
    assert (b.unknown_fields, b.missing_fields) == (("items.x",), ("note", "due", "inner"))


def test_csv_files_with_one_header_are_read_together(tmp_path, read_alone):
    contents = {"a": b'id,note\n1,"x,y"\n2,', "b": "\ufeffid,note\n3,é\n".encode()}
    rows, _, results = staged(tmp_path, pieces_in(tmp_path, contents), FormatOptions("csv"))
    assert read_alone == []
    assert [(row["id"], row["note"]) for _, row in rows] == [(1, "x,y"), (2, None), (3, "é")]
    assert [result.rows_loaded for result in results] == [2, 1]


def test_a_bad_or_deleted_file_costs_the_others_nothing(tmp_path, read_alone):
    contents = {str(n): lines_of([n, "bad"] if n == 70 else [n]).encode() for n in range(128)}
    pieces = pieces_in(tmp_path, contents)
    (tmp_path / "127").unlink()
    rows, rejects, results = staged(tmp_path, pieces)
    assert [row["id"] for _, row in rows] == list(range(127))
    assert [(row["path"][-3:], row["line"]) for row in rejects] == [("/70", 2)]
    assert [result.outcome for result in results] == ["loaded"] * 127 + ["gone"]
    assert "70" in read_alone
    assert len(read_alone) <= 4


ORDINARY = [
    *('{"id":1}', '{"id":2,"note":null}', '{"note":"x","inner":{"n":1}}', '{"id":3,"day":9}'),
    *('{"id":4,"x":1}', '{"items":[{"n":1,"x":1},null]}', '{"id":5,"inner":{"x":"y"}}'),
]
ODD = [
    *('{"id":6,"x":null}', '{"id":7,"\\u0078":null}', '{"id":8,"inner.x":1}', '{"ID":9}', "{}"),
    *(
        '{"id":"x"}',
        '{"id":1',
        '{"id":1}{"id":2}',
        "",
        '{"id":null}',
        '{"x":1}',
        '{"id":1,"x":"y"}',
    ),
    *(
        '{"inner":"{\\"n\\":1,\\"z\\":1}"}',
        '{"id":1,"a/b":1}',
        '{"id":1,"a\\/b":null}',
        '[{"id":1}]',
    ),
]
JSON_TEXTS = st.lists(st.sampled_from(ORDINARY * 8 + ODD), max_size=3).map("\n".join)
HEADERS = ["id,note", "ID,Note", "id;note", "id, note", "id,more", "id,due", "id,inner", "id,note,"]
CSV_ROWS = [
    *("1,a", "2,", '3,"b,c"', '4,""', "5,é", "6,2026-01-05") * 6,
    *(
        "",
        " ,",
        "id,note",
        "x,a",
        "7",
        "8,a,",
        '9,"a',
        'b"',
        '1,"a\\"b"',
        "1, a",
        "1,a\r2,b",
        "1;a",
    ),
    *('"1,234",a', '"1,5",a', "1.234;a", "1,03/04/2026", "1,13/04/2026", '1,"{""n"":1,""z"":1}"'),
    *("1,\udce9", "\ufeff1,a", "NULL,a"),
]


@st.composite
def csv_texts(draw):
    header = draw(st.shared(st.sampled_from(HEADERS + ["id,note"] * 3)) | st.just("id,note"))
    rows = draw(st.lists(st.sampled_from(CSV_ROWS), max_size=3))
    text = draw(st.sampled_from(["\n", "\n", "\r\n"])).join([header, *rows])
    return text.replace(",", ";") if ";" in header else text


def files_of(texts):
    folders = st.sampled_from(["", "", "", "day=1/", "day=x/", "other=1/"])
    packings = [
        bytes,
        bytes,
        gzip.compress,
        codecs.BOM_UTF8.__add__,
        lambda b: gzip.compress(b)[:-3],
    ]
    return st.lists(st.tuples(folders, texts, st.sampled_from(packings)), min_size=2, max_size=4)


@pytest.mark.parametrize(
    ("options", "texts"),
    [(JSON, JSON_TEXTS), (FormatOptions("csv", header=True), csv_texts())],
    ids=["json", "csv"],
)
@settings(max_examples=seed_count(250))
@given(
    data=st.data(),
    new_fields=st.sampled_from(["ignore", "ignore", "rescue", "reject", "add"]),
    bad_rows=st.sampled_from(["reject", "rescue", "skip_file"]),
)
def test_together_and_alone_give_the_same_answers(options, texts, data, new_fields, bad_rows):
    contents = {
        f"{folder}{number}": pack(text.encode(errors="surrogateescape"))
        for number, (folder, text, pack) in enumerate(data.draw(files_of(texts)))
    }
    with tempfile.TemporaryDirectory() as folder:
        reading = (folder, pieces_in(folder, contents), options)
        together = staged(*reading, new_fields=new_fields, bad_rows=bad_rows)
        with mock.patch.object(BundleReader, "small_file", return_value=None):
            alone = staged(*reading, new_fields=new_fields, bad_rows=bad_rows)
    assert together == alone
