"""A snapshot expires only if neither the table's retention nor a branch or tag keeps it."""

import json
import time
import uuid
from types import SimpleNamespace

import pytest

from icefeed.errors import ConfigError
from icefeed.tables.iceberg.expiry import plan_expiry
from icefeed.tables.table import Retention
from tests.support import catalogs
from tests.support.metadata import edited_metadata
from tests.support.rest_catalog import RestCatalog

DAY = 86400
MAX_AGE = "history.expire.max-snapshot-age-ms"
KEEP_ONE = "destination.maintenance.max_snapshots=1"


def load(feed, batches):
    """Returns the id of each batch's snapshot. Each is a partition, so nothing is compacted."""
    feed.set("destination.partitions = [id]")
    for id_ in range(batches):
        feed.upload(str(id_), [id_])
    feed.run("source.file.max_files_per_trigger=1")
    return snapshots(feed)


def snapshots(feed):
    found = sorted(feed.iceberg().snapshots(), key=lambda one: one.sequence_number)
    return [one.snapshot_id for one in found]


def ids_at(feed, snapshot_id):
    return sorted(feed.iceberg().scan(snapshot_id=snapshot_id).to_arrow()["id"].to_pylist())


def tag(feed, snapshot_id):
    feed.iceberg().manage_snapshots().create_tag(snapshot_id, "audit").commit()


def days(count):
    return count * DAY * 1000


DEFAULTS = Retention(5 * DAY, 3)
NAMES_AGE = Retention(15 * DAY, 3, names_seconds=True)
NAMES_COUNT = Retention(5 * DAY, 3, names_snapshots=True)


@pytest.mark.parametrize(
    ("retention", "properties", "refs", "kept"),
    [
        (DEFAULTS, {}, {}, [3, 2, 1]),
        (DEFAULTS, {MAX_AGE: days(25)}, {}, [20, 10, 4, 3, 2, 1]),
        (DEFAULTS, {MAX_AGE: days(2) + 60_000}, {}, [2, 1]),
        (NAMES_AGE, {MAX_AGE: days(25)}, {}, [10, 4, 3, 2, 1]),
        (NAMES_COUNT, {MAX_AGE: days(25)}, {}, [3, 2, 1]),
        (DEFAULTS, {"history.expire.min-snapshots-to-keep": 5}, {}, [10, 4, 3, 2, 1]),
        (NAMES_COUNT, {}, {"main": {"max-snapshot-age-ms": days(15)}}, [10, 4, 3, 2, 1]),
        (DEFAULTS, {}, {"main": {"max-snapshot-age-ms": 1}}, [1]),
        (NAMES_COUNT, {}, {"main": {"max-snapshot-age-ms": 1}}, [3, 2, 1]),
        (DEFAULTS, {}, {"t": {"snapshot-id": 20, "type": "tag"}}, [20, 3, 2, 1]),
        (DEFAULTS, {}, {"t": {"snapshot-id": 20, "max-ref-age-ms": days(9)}}, [3, 2, 1]),
        (DEFAULTS, {}, {"b": {"snapshot-id": 20, "min-snapshots-to-keep": 2}}, [30, 20, 3, 2, 1]),
    ],
)
def test_whose_retention_counts(monkeypatch, retention, properties, refs, kept):
    """Each snapshot's id is its age in days."""
    monkeypatch.setattr("time.time", lambda: 100 * DAY)
    ages = [30, 20, 10, 4, 3, 2, 1]
    head = {"snapshot-id": 1, "type": "branch"}
    metadata = {
        "properties": {key: str(value) for key, value in properties.items()},
        "refs": {name: head | ref for name, ref in ({"main": {}} | refs).items()},
        "snapshots": [
            {"snapshot-id": age, "parent-snapshot-id": parent, "timestamp-ms": days(100 - age)}
            for parent, age in zip([40, *ages], ages, strict=False)
        ],
    }
    expired = plan_expiry("t", metadata, retention).snapshot_ids
    assert [age for age in ages if age not in expired] == kept


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
def test_a_tables_own_retention_stands_until_the_config_names_one(feed, monkeypatch):
    feed.set(f'destination.properties."{MAX_AGE}" = {days(365)}')
    all_three = load(feed, 3)
    next_month = SimpleNamespace(time=lambda: time.time() + 30 * DAY)
    monkeypatch.setattr("icefeed.tables.iceberg.expiry.time", next_month)
    feed.maintain()
    assert snapshots(feed) == all_three
    feed.maintain("destination.maintenance.keep_snapshots_for=5d")
    assert (snapshots(feed), feed.ids()) == (all_three[-1:], [0, 1, 2])


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
@pytest.mark.platform
def test_a_tag_that_is_made_during_expiry_keeps_its_snapshot(feed, at):
    first, _, last = load(feed, 3)
    at("expiry_checked", lambda: tag(feed, first))
    feed.maintain(KEEP_ONE)
    assert (snapshots(feed), ids_at(feed, first)) == ([first, last], [0])
    # Or time travel to the second batch would give the rows of the first.
    assert [entry.snapshot_id for entry in feed.iceberg().history()] == [last]


@pytest.mark.both_engines
def test_a_retention_that_is_raised_during_expiry_counts(feed, at):
    def keep_more():
        with feed.iceberg().transaction() as change:
            change.set_properties({"history.expire.min-snapshots-to-keep": "2"})

    all_three = load(feed, 3)
    at("expiry_checked", keep_more)
    feed.maintain(KEEP_ONE)
    assert snapshots(feed) == all_three[1:]


@pytest.mark.both_engines
def test_a_tag_that_is_made_during_expiry_on_glue_keeps_its_snapshot(feed, moto, at):
    server = catalogs.glue(moto)
    feed.schema = f"s{uuid.uuid4().hex[:8]}"
    feed.reader = server.reader
    feed.set(f"destination.schema = {feed.schema}", f"catalog = {json.dumps(server.options)}")
    first, second, last = load(feed, 3)
    expiring = feed.iceberg().snapshot_by_id(second).manifest_list
    at("expiry_checked", lambda: tag(feed, first))
    feed.maintain(KEEP_ONE)
    assert (snapshots(feed), ids_at(feed, first)) == ([first, last], [0])
    assert [entry.snapshot_id for entry in feed.iceberg().history()] == [last]
    assert not feed.iceberg().io.new_input(expiring).exists()


@pytest.mark.both_engines
def test_a_rest_catalog_is_asked_again_right_before_the_commit(feed, tmp_path, moto, bucket, at):
    with RestCatalog(tmp_path, moto, bucket) as catalog:
        catalog.serve(feed, moto)
        first, _, last = load(feed, 3)
        at("expiry_planned", lambda: tag(feed, first))
        feed.maintain(KEEP_ONE)
    assert (snapshots(feed), ids_at(feed, first)) == ([first, last], [0])


def test_nothing_goes_while_a_catalog_gives_only_some_snapshots(
    feed, tmp_path, moto, bucket, monkeypatch
):
    class OnlyHeads(RestCatalog):
        def _said(self, *asked):
            said = super()._said(*asked)
            if metadata := (said or {}).get("metadata"):
                metadata["snapshots"] = metadata["snapshots"][-1:]
            return said

    with OnlyHeads(tmp_path, moto, bucket) as catalog:
        catalog.serve(feed, moto)
        all_three = load(feed, 3)
        monkeypatch.setattr("icefeed.tables.unused.ORPHAN_AGE_SECONDS", 0)
        with pytest.raises(ConfigError, match="the catalog gives only some snapshots"):
            feed.maintain()
    assert [ids_at(feed, one) for one in all_three] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.both_engines
def test_statistics_go_with_their_snapshot(feed, way):
    files = {}
    ids = load(feed.in_way("local"), 2)
    with edited_metadata(feed) as metadata:
        for id_ in ids:
            files[id_] = feed.place() / "metadata" / f"partition-stats-{id_}-{uuid.uuid4()}.parquet"
            files[id_].touch()
        metadata["partition-statistics"] = [
            {"snapshot-id": id_, "statistics-path": f"file://{path}", "file-size-in-bytes": 0}
            for id_, path in files.items()
        ]
    feed.in_way(way).maintain(KEEP_ONE)
    assert [one.snapshot_id for one in feed.iceberg().metadata.partition_statistics] == ids[1:]
    assert [path.exists() for path in files.values()] == [False, True]
