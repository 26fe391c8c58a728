"""What a manifest says of its files is believed: their columns, counts and checksums."""

import gzip
import hashlib
import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.deliveries import fates, put, waits
from tests.support.feed import lines_of

pytestmark = pytest.mark.slow

OBJECTS = '"b","1","STANDARD"\n"b","a+b%2Bc%2F%C3%A9","GLACIER"\n'
SIZES = '"b","a+1","10"\n"b","a%2B2","3000000000"\n'
SALES = [
    {"name": "id", "type": {"base": "integer"}},
    {"name": "zip", "type": {"base": "character varying", "max_length": 5}},
    {"name": "paid", "type": {"base": "numeric", "precision": 20, "scale": 8}},
]


def with_manifests(feed, *lines):
    return feed.set('source.delivery.manifest = "*/manifest"', *lines)


def as_csv(feed, schema, *lines):
    return with_manifests(feed, "source.file.format = csv", f"source.schema = {schema}", *lines)


def inventory(feed, content, columns, md5=None, file_format="CSV"):
    """Writes an S3 Inventory of one file, with its manifest."""
    if file_format == "CSV":
        content = gzip.compress(content.encode(), mtime=0)
    feed.write("data/a", content)
    file = {"key": "x/data/a", "MD5checksum": md5 or hashlib.md5(content).hexdigest()}
    manifest = {"fileFormat": file_format, "fileSchema": columns, "files": [file]}
    put(feed, "1/manifest", json.dumps(manifest | {"destinationBucket": "arn:aws:s3:::b"}))


def unload(feed, day, elements=(), **parts):
    """Writes a delivery as Redshift's UNLOAD does.

    Each part is a pair: its content, or None if it is not there, and its entry's other keys.
    """
    entries = []
    for name, (content, entry) in parts.items():
        if content is not None:
            put(feed, f"{day}/{name}", content)
        entries.append({"url": f"s3://b/x/{day}/{name}", **entry})
    schema = {"schema": {"elements": elements}} if elements else {}
    put(feed, f"{day}/manifest", json.dumps({"entries": entries, **schema}))


def count(records):
    return {"meta": {"record_count": records}}


def values(feed, *columns):
    return sorted(tuple(row[name] for name in columns) for row in feed.rows())


def test_an_inventory_has_its_manifests_columns_and_plain_keys(feed):
    inventory(as_csv(feed, "infer"), OBJECTS, "Bucket, Key, StorageClass")
    previewed = feed.api().preview().rows.to_pylist()
    feed.run()
    assert previewed == feed.rows()
    assert values(feed, "Key", "StorageClass") == [("1", "STANDARD"), ("a b+c/é", "GLACIER")]


def test_fields_take_an_inventorys_columns_by_name_or_if_none_is_named_by_position(feed):
    as_csv(feed, "[{ name: storage_class, type: string }, { name: path, type: string, from: Key }]")
    inventory(feed, OBJECTS, "Bucket, Key, StorageClass")
    assert feed.api().preview().rows.to_pylist()[1] == {
        "storage_class": "GLACIER",
        "path": "a b+c/é",
    }
    as_csv(feed, json.dumps([{"name": f"_c{at}", "type": "string"} for at in range(3)])).run()
    assert values(feed, "_c1") == [("1",), ("a b+c/é",)]


def test_an_inventory_whose_column_is_replaced_by_another_fails(feed):
    as_csv(feed, "[{ name: key, type: string }, { name: storage_class, type: string }]")
    inventory(feed, '"a","SSE-S3"\n', "Key, EncryptionStatus")
    (failed,) = feed.run().files
    assert ("lacks storage_class" in failed.error, feed.rows()) == (True, [])


@pytest.mark.parametrize("keeps_text", ["true", "false"])
def test_later_readings_know_the_columns_without_the_manifest(feed, keeps_text):
    fields = "[{ name: size, type: %s }, { name: key, type: string }]"
    as_csv(feed, fields % "int", "destination.lineage = true")
    feed.set(f"destination.rejects.keep_text = {keeps_text}")
    inventory(feed, SIZES, "Bucket, Key, Size")
    feed.run()
    (feed.source / "1/manifest").unlink()
    as_csv(feed, fields % "bigint").retry()
    expected = [("a 1", 10), ("a+2", 3_000_000_000)]
    assert values(feed, "key", "size") == expected
    feed.undo("data/a")
    feed.reload("data/a")
    assert values(feed, "key", "size") == expected


@pytest.mark.parametrize("header", ["", "id|zip|paid\n"])
def test_an_unload_has_its_manifests_columns_and_types(feed, header):
    text = header + "1|10037|17934876136.64876512\n||\n2|10038|1.00000000\n"
    unload(as_csv(feed, "infer"), 1, SALES, a=(text, count(text.count("\n"))))
    feed.run()
    assert {(row["id"], row["zip"], row["paid"]) for row in feed.rows()} == {
        (1, "10037", Decimal("17934876136.64876512")),
        (None, None, None),
        (2, "10038", 1),
    }


def test_nothing_is_guessed_of_parts_whose_columns_are_declared(feed):
    texts = {"a": "1| c |1\n2| d|1\n", "b": "|e|1\n|Total|1\n", "c": "||\n", "d": "3|'f'|1\n"}
    parts = {name: (text, count(text.count("\n"))) for name, text in texts.items()}
    unload(as_csv(feed, "infer"), 1, SALES, **parts)
    feed.run()
    assert {row["zip"] for row in feed.rows()} == {" c ", " d", "e", "Total", None, "'f'"}


def test_a_part_with_another_count_fails_its_delivery_until_it_is_mended(feed):
    unload(with_manifests(feed), 1, a=([1], count(1)), b=([2, "x"], count(3)))
    (failed,) = feed.run().files
    assert (failed.reason, feed.ids()) == ("incomplete", [])
    assert "b: it has 2 records, but its manifest counts 3" in failed.error
    put(feed, "1/b", [2, "x", 3])
    feed.run()
    assert feed.ids() == [1, 2, 3]


def test_a_value_that_breaks_its_line_shows_in_the_count(feed):
    unload(as_csv(feed, "infer"), 1, SALES[1:2], a=("two\nlines\n", count(1)))
    (failed,) = feed.run().files
    assert "has 2 records, but its manifest counts 1" in failed.error


@pytest.mark.parametrize("file_format", ["CSV", "Parquet"])
def test_a_part_with_another_checksum_fails_its_delivery(feed, file_format):
    content, columns = '"1","x"\n', "Id, Note"
    if file_format == "Parquet":
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pa.table({"id": [1], "note": ["x"]}), buffer)
        content, columns = buffer.getvalue(), "message s3.inventory { required binary note; }"
    with_manifests(feed, f"source.file.format = {file_format.lower()}")
    inventory(feed, content, columns, "0" * 32, file_format)
    (failed,) = feed.run().files
    assert (f"manifest says {'0' * 32}" in failed.error, feed.ids()) == (True, [])
    inventory(feed, content, columns, None, file_format)
    feed.run()
    assert feed.ids() == [1]


@pytest.mark.spark
def test_a_manifest_of_no_files_deletes_all_keys(feed):
    with_manifests(feed, "destination { keys = [id], mode = upsert, delete_missing = true }")
    unload(feed.set("source.delivery.min_rows_ratio = 0"), 1, a=([1], {}))
    feed.run()
    assert feed.ids() == [1]
    unload(feed, 2)
    feed.run()
    assert feed.ids() == []


@pytest.mark.parametrize("place", ["feed", "queue_feed"])
def test_a_manifest_of_no_files_is_an_empty_snapshot(request, way, place):
    feed = request.getfixturevalue(place)
    if place == "queue_feed":
        feed.set(f'source {{ queue = null, file.path = "s3://{feed.bucket}/in" }}')
    unload(with_manifests(feed, "destination.mode = replace"), 1, a=([1], {}))
    feed.run()
    unload(feed, 2)
    assert (fates(feed.run()), feed.ids()) == ([("manifest", "failed", "too_few_rows")], [1])
    feed.set("source.delivery.min_rows_ratio = 0").retry()
    assert (feed.ids(), feed.verify().differences, feed.run().batch) == ([], [], None)
    unload(feed, 3, a=([3], {}))
    feed.run()
    assert feed.ids() == [3]


@pytest.mark.parametrize(("mode", "left"), [("append", [1, 2]), ("replace_delivery", [2])])
def test_a_manifest_that_is_emptied_takes_only_its_own_rows(feed, mode, left):
    with_manifests(feed, f"destination.mode = {mode}", "source.delivery.min_rows_ratio = 0")
    unload(feed, 1, a=([1], {}))
    unload(feed, 2, a=([2], {}))
    unload(feed, 3)
    assert not feed.run().set_aside
    unload(feed, 1)
    feed.run()
    assert (feed.ids(), feed.verify().differences, feed.run().batch) == (left, [], None)


def test_a_file_that_is_not_mandatory_is_not_waited_for_and_loads_if_it_comes(feed, caplog):
    optional = {"mandatory": False}
    unload(with_manifests(feed), 1, a=([1], {}), b=(None, optional))
    unload(feed, 2, a=(None, optional))
    feed.run()
    assert (feed.ids(), len(waits(feed))) == ([1], 1)
    assert "loads without 1 file of its manifest, such as s3://b/x/1/b" in caplog.text
    put(feed, "1/b", [2])
    feed.run()
    assert feed.ids() == [1, 2]


def test_the_rows_of_a_cleared_file_stay_although_it_is_not_mandatory(feed):
    with_manifests(feed, "destination.mode = replace_delivery")
    feed.set("source.after_load { action = delete, after = 0s }")
    unload(feed, 1, a=([1], {"mandatory": False}))
    feed.run()
    unload(feed, 1, a=(None, {"mandatory": False}), b=([2], {}))
    assert (fates(feed.run()), feed.ids()) == ([("manifest", "failed", "cleared")], [1])
    feed.api().retry("1/manifest", whole=True)
    assert feed.ids() == [2]


def test_dynamodbs_manifest_is_read(feed):
    lines = []
    for id_ in (1, 2):
        feed.write(f"1/data/{id_}.json.gz", gzip.compress(lines_of([id_]).encode()))
        lines.append({"itemCount": 1, "dataFileS3Key": f"AWSDynamoDB/1/data/{id_}.json.gz"})
    with_manifests(feed).send_records("1/manifest", *lines)
    feed.run()
    assert feed.ids() == [1, 2]


def test_a_cost_report_keeps_only_the_last_assembly_of_each_month(feed):
    def assemble(month, assembly, ids):
        put(feed, f"{month}/{assembly}/costs-1.json", ids)
        manifest = {"bucket": "b", "reportKeys": [f"cur/costs/{month}/{assembly}/costs-1.json"]}
        for folder in (f"{month}/{assembly}", month):
            put(feed, f"{folder}/costs-Manifest.json", json.dumps(manifest))
        feed.run()

    feed.set('source.delivery.manifest = "*/*-Manifest.json"')
    feed.set("destination.mode = replace_delivery")
    assemble("20260101-20260201", "first", [1])
    assemble("20260201-20260301", "first", [5])
    assemble("20260101-20260201", "second", [2, 3])
    assert feed.ids() == [2, 3, 5]


@pytest.mark.parametrize("has_header", [False, True])
def test_a_column_that_is_added_has_its_manifests_type(feed, has_header):
    as_csv(feed, "[{ name: i_d, type: int }]", "source.new_fields = add")
    header = "id|zip|paid\n" if has_header else ""
    unload(feed, 1, SALES, a=(header + "1|10037|2\n", {}))
    feed.run()
    assert feed.rows() == [{"i_d": 1, "zip": "10037", "paid": 2}]
    assert feed.arrow().schema.field("paid").type == pa.decimal128(20, 8)


def test_an_inventory_of_versions_loads_with_its_types(feed):
    columns = "Bucket, Key, VersionId, IsLatest, Size, LastModifiedDate, ETag"
    rows = '"b","Total","","true","","2026-01-05T10:00:00.000Z",""\n'
    rows = '"b","NULL","007","false","7","2026-01-05T09:00:00.000Z","12e3"\n' + rows
    inventory(as_csv(feed, "infer"), rows, columns)
    feed.run()
    assert values(feed, "Key", "IsLatest", "Size", "ETag") == [
        ("NULL", False, 7, "12e3"),
        ("Total", True, None, ""),
    ]
    assert feed.rows()[0]["LastModifiedDate"].tzinfo
