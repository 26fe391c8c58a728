"""What the reader makes of truncations, and of updates that change a row's key."""

import io
import zipfile
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.formats.plan import Deletes
from tests.support.changes import PLACEHOLDER, event, lines
from tests.support.reading import read, schema_of

DELETES = Deletes(("id",), "_change_order", are_soft=False, are_transformed=False, are_stored=False)
CHANGES = "20260105-101700123"


def changes(data, tool="debezium", format_="json", deletes=DELETES, more=None, **options):
    own = {"_change_order": "string", "_change_op": "string"}
    schema = schema_of(**{"id": "int", "note": "string"} | (more or {}) | own)
    return read(data, schema, format_, changes=tool, deletes=deletes, **options)


def told(found):
    return [(row["_change_op"], row["id"], row["note"]) for row in found.rows]


def survivors(found):
    return [row["id"] for row in found.rows if row["_change_order"] > found.found.truncated_at]


def of_table(name, one):
    return one | {"source": one["source"] | {"table": name}}


@pytest.mark.parametrize(
    "times", [(1, 2, 3, 4), (5, 5, 5, 5), (9, 3, 4, 5), (1, 2, 9, 3), (None,) * 4], ids=str
)
def test_a_truncation_sorts_between_its_neighbours_whatever_the_connectors_clock_did(times):
    events = [
        event("c", times[0], 98, id=1),
        event("c", times[1], 99, id=2),
        event("t", times[2], 100),
        event("c", times[3], 101, id=3),
    ]
    found = changes(lines(*events))
    assert survivors(found) == [3]
    assert found.notes == ["truncation, which removes all older rows: line 3"]
    assert not found.rejects


def test_the_latest_truncation_of_an_archive_counts():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("b.json", lines(event("t", 7, 7), event("c", 8, 8, id=2)))
        archive.writestr("a.json", lines(event("t", 1, 1), event("c", 2, 2, id=1)))
    assert survivors(changes(out.getvalue())) == [2]


@pytest.mark.parametrize(
    ("setting", "named"), [({"are_soft": True}, "soft_delete"), ({"order_by": "id"}, "order_by")]
)
def test_a_truncation_that_cannot_apply_is_rejected_and_applies_in_a_retry_once_it_can(
    setting, named
):
    data = lines(event("c", 1, 1, id=1), event("t", 2, 2))
    found = changes(data, deletes=replace(DELETES, **setting))
    assert found.found.truncated_at is None
    assert [named in reject.cause.reason for reject in found.rejects] == [True]
    retried = changes(data, kept=found.kept())
    assert retried.found.truncated_at == changes(data).found.truncated_at is not None


def test_a_truncation_of_one_shard_does_not_empty_the_others_even_in_a_retry():
    data = lines(of_table("t_1", event("t", 1, 1)), of_table("t_2", event("c", 2, 2, id=1)))
    found = changes(data)
    for reading in (found, changes(data, kept=found.kept())):
        assert reading.found.truncated_at is None
        assert "only one of the feed's partitions or shards" in reading.rejects[0].cause.reason


def test_a_clock_that_stepped_back_is_mended_by_the_key_and_not_by_required_fields():
    data = lines(event("c", 9, 1, id=1, note="first"), event("u", 3, 2, id=1, note="second"))
    orders = changes(data, more={"note": {"type": "string", "required": True}}).column(
        "_change_order"
    )
    assert orders[0] < orders[1]


@pytest.mark.parametrize(
    ("before", "wanted"),
    [
        ({"id": 1, "note": "long"}, [("D", 1, None), ("U", 2, "long")]),
        ({"id": 1, "note": None}, [("D", 1, None), ("U", 2, PLACEHOLDER)]),
        ({"id": 2, "note": "long"}, [("U", 2, PLACEHOLDER)]),
        ({"id": None, "note": "long"}, [("U", 2, PLACEHOLDER)]),
    ],
)
def test_an_update_with_another_key_in_before_deletes_the_old_row_first(before, wanted):
    found = changes(lines(event("u", 1, 1, id=2, note=PLACEHOLDER) | {"before": before}))
    assert told(found) == wanted


def test_the_old_rows_delete_has_the_updates_value_of_order_by():
    update = event("u", 1, 1, id=2, note="later") | {"before": {"id": 1, "note": "earlier"}}
    found = changes(lines(update), deletes=replace(DELETES, order_by="note"))
    assert told(found) == [("D", 1, "later"), ("U", 2, "later")]


def streamed(data, **more):
    return {"data": data, "metadata": {"record-type": "data", "operation": "update"}} | more


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


MOVES = [{"id": 2, "note": "a", "BI_id": 1}, {"id": 3, "note": "b", "BI_id": 3}]
MOVES += [{"id": 4, "note": "c", "BI_id": None}]
DMS_FILES = [
    ("csv", "Op,id,note,BI_id\nU,2,a,1\nU,3,b,3\nU,4,c,\n"),
    ("parquet", as_parquet([{"Op": "U"} | row for row in MOVES])),
    ("json", lines(*({"Op": "U"} | row for row in MOVES))),
    ("json", lines(*map(streamed, MOVES))),
    (
        "json",
        lines(
            *(
                streamed({"id": r["id"], "note": r["note"]}, **{"before-image": {"id": r["BI_id"]}})
                for r in MOVES
            )
        ),
    ),
]


@pytest.mark.parametrize(("format_", "data"), DMS_FILES, ids=range(len(DMS_FILES)))
def test_a_before_image_of_dms_deletes_the_old_row_and_is_no_column(format_, data):
    found = changes(data, "dms", format_, name=f"{CHANGES}.{format_}", new_fields="reject")
    assert told(found) == [("D", 1, None), ("U", 2, "a"), ("U", 3, "b"), ("U", 4, "c")]
    assert not found.found.unknown_fields


def test_a_column_that_only_looks_like_a_before_image_loads():
    more = {"BI_note": "string", "BI_report": "string"}
    data = "Op,id,note,BI_note,BI_report,BI_id\nU,1,a,b,c,1\n"
    found = changes(data, "dms", "csv", more=more, name=f"{CHANGES}.csv")
    assert [(row["BI_note"], row["BI_report"]) for row in found.rows] == [("b", "c")]
    assert "before-image columns, read only for a changed key: 1" in found.notes
