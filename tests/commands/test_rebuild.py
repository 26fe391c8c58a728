"""`rebuild` in the modes that append or replace. The merges' are in tests/engines."""

import os
import signal
import time
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from icefeed import ConfigError, IcefeedError, hooks
from tests.support import faults
from tests.support.processes import ROOT

AS_DOUBLE = "source.schema = [{ name: id, type: int }, { name: amount, type: double }]"
AS_DECIMAL = 'source.schema = [{ name: id, type: int }, { name: amount, type: "decimal(20,8)" }]'
AS_TEXT = "source.schema = [{ name: id, type: string }, { name: note, type: string }]"
EXACT = {1: Decimal("17934876136.64876512"), 2: Decimal("0.10000000")}
MOVES = 'source.after_load {{ action = move, after = 0s, to = "{}" }}'


@pytest.fixture
def payments(feed):
    """Two files, whose amounts a double has rounded."""
    feed.set(AS_DOUBLE)
    for id_, amount in EXACT.items():
        feed.write(f"{id_}.json", f'{{"id": {id_}, "amount": {amount}}}\n')
        feed.run()
    return feed


def files_below(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def refusal(feed, *overrides, **options):
    """The message of a rebuild that leaves the table and the ledger as they were."""
    before = feed.version(), feed.ledger("batch")
    with pytest.raises(IcefeedError) as raised:
        feed.rebuild(*overrides, **options)
    assert (feed.version(), feed.ledger("batch")) == before
    return str(raised.value)


@pytest.mark.both_formats
@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
@pytest.mark.platform
def test_a_wrong_type_is_mended_in_one_commit_that_can_be_rolled_back(payments):
    rounded, before = payments.by_id("amount"), payments.version()
    payments.upload("3.json", ["bad", 3])
    payments.run()
    payments.set(AS_DECIMAL, "destination { lineage = true, partitions = [id] }")

    rebuilt = payments.rebuild()

    assert payments.by_id("amount") == EXACT | {3: None} != rounded
    assert payments.rejected_ids() == ["bad"]
    assert (rebuilt.file_count, rebuilt.rows_loaded, rebuilt.rows_rejected) == (3, 3, 1)
    assert "change amount from double to decimal(20,8)" in rebuilt.changes
    assert all("id=" in url for url in payments.data_files())
    assert payments.verify().differences == []

    payments.roll_back(before)
    payments.undo()
    assert payments.by_id("amount") == rounded
    payments.set(AS_DOUBLE, "destination { lineage = false, partitions = [] }")
    payments.upload("4.json", [4])
    payments.run()
    assert payments.ids() == [1, 2, 4]
    assert payments.verify().differences == []


def test_the_refusal_of_a_new_type_leads_to_the_rebuild_and_the_job_goes_on(payments):
    payments.set(AS_DECIMAL)
    with pytest.raises(ConfigError, match="icefeed rebuild"):
        payments.run()

    payments.rebuild()
    payments.write("3.json", '{"id": 3, "amount": 99999999999.12345678}')
    payments.run()

    assert payments.by_id("amount") == EXACT | {3: Decimal("99999999999.12345678")}


def test_the_old_snapshot_keeps_its_values_and_is_the_parent_of_the_new_one(payments):
    before, rows = payments.version(), payments.rows()

    payments.rebuild(AS_DECIMAL)

    table = payments.iceberg()
    assert table.current_snapshot().parent_snapshot_id == before
    assert table.scan(snapshot_id=before).to_arrow().to_pylist() == rows


def test_reload_after_the_rollback_of_a_rebuild_rebuilds_again(payments):
    before = payments.version()
    payments.set(AS_DECIMAL).rebuild()
    payments.upload("3.json", [3])
    payments.run()
    payments.roll_back(before)

    payments.reload()

    assert payments.by_id("amount") == EXACT | {3: None}


def test_a_rolled_back_rebuild_that_changed_the_type_of_a_partition_is_done_again(feed):
    feed.set("destination.partitions = [id]").upload("a.json", [1])
    feed.run()
    before = feed.version()
    feed.set('source.schema = [{ name: id, type: "decimal(9,0)" }]').rebuild()
    feed.roll_back(before)

    feed.reload()

    assert feed.ids() == [Decimal(1)]


@pytest.mark.both_engines
@pytest.mark.platform
@pytest.mark.parametrize("column", ["id", "note", "more.kind"])
def test_going_back_from_a_rebuild_leaves_each_partitioning_its_column(feed, column):
    more = "{ name: more, type: struct, properties: [{ name: n, type: int }%s] }"
    feed.set(f"source.schema = [{{ name: id, type: int }}, {more % ''}]")
    feed.send_records("a", {"id": 1, "note": "x", "more": {"n": 2, "kind": "y"}})
    feed.run()
    before = feed.version()
    wider = more % ", { name: kind, type: string }"
    feed.rebuild(
        f"source.schema = [{{ name: id, type: string }}, {{ name: note, type: string }}, {wider}]",
        f'destination.partitions = ["{column}"]',
    )
    feed.roll_back(before)
    feed.undo()
    feed.send_records("b", {"id": 3, "more": {"n": 4}})
    feed.run()
    assert feed.ids() == [1, 3]
    table = feed.iceberg()
    (source,) = {field.source_id for spec in table.specs().values() for field in spec.fields}
    assert (table.schema().find_column_name(source), table.spec().fields) == (column, ())


def test_going_back_from_a_rebuild_can_be_rolled_back_too(payments):
    before = payments.version()
    payments.rebuild(AS_DECIMAL)
    rebuilt = payments.version()
    payments.roll_back(before)
    payments.undo()

    payments.roll_back(rebuilt)
    payments.undo(overrides=[AS_DECIMAL])

    assert payments.by_id("amount") == EXACT
    assert payments.verify().differences == []


def test_a_dry_run_names_the_changes_and_writes_nothing(payments):
    before = files_below(payments.warehouse), payments.version()

    planned = payments.rebuild(AS_DECIMAL, "destination.partitions = [id]", dry_run=True)

    assert planned.file_count == 2
    assert planned.changes == [
        "change amount from double to decimal(20,8)",
        "partition by id, in place of nothing",
    ]
    assert (files_below(payments.warehouse), payments.version()) == before


@pytest.mark.both_formats
@pytest.mark.both_engines
def test_a_rebuild_in_steps_leaves_no_file_but_the_tables_own(payments):
    payments.rebuild(AS_DECIMAL, "source.file.max_files_per_trigger = 1")

    assert payments.by_id("amount") == EXACT
    folders = {path.name for path in payments.place().parent.iterdir()}
    assert folders == {payments.table + suffix for suffix in ("", "_files", "_rejects")}
    if payments.format == "iceberg":
        table = payments.iceberg()
        named = {snapshot.manifest_list for snapshot in table.snapshots()}
        named.update(table.inspect.all_manifests()["path"].to_pylist())
        for snapshot in table.snapshots():
            scan = table.scan(snapshot_id=snapshot.snapshot_id)
            named.update(task.file.file_path for task in scan.plan_files())
        stored = {
            p.name for p in files_below(payments.place()) if p.suffix in (".avro", ".parquet")
        }
        assert stored == {os.path.basename(url) for url in named}


def test_a_path_that_no_longer_fills_a_column_stops_the_rebuild(feed):
    feed.set("source.schema = infer")
    feed.upload("region=eu/a.json", [1])
    feed.run()
    feed.set(f'source.file.path = "{feed.source}/region=eu"')

    assert "would lose 'region'" in refusal(feed)

    feed.rebuild('source.file.path_pattern = "region=(?P<region>[a-z]+)"')
    assert feed.by_id("region") == {1: "eu"}


def test_other_content_with_the_same_time_and_size_stops_the_rebuild(feed):
    feed.upload("a.json", [1], modified=100)
    feed.run()
    feed.upload("a.json", [2], modified=100)

    assert "a.json" in refusal(feed)


def test_a_reject_without_text_is_retried_from_the_archive(feed):
    feed.set(MOVES.format(feed.folder / "done"), "destination.rejects.keep_text = false")
    feed.upload("a.json", [1, 200])
    feed.run()
    feed.rebuild("source.schema = [{ name: id, type: int, max: 100 }]")

    feed.retry()

    assert feed.ids() == [1, 200]


def test_exports_that_were_appended_by_mistake_give_way_to_the_newest(feed):
    feed.upload("monday.json", [1, 2], modified=100)
    feed.upload("tuesday.json", [1, 3], modified=200)
    feed.run()

    feed.set("destination.mode = replace").rebuild()

    assert feed.ids() == [1, 3]
    assert feed.run().file_count == 0
    assert feed.verify().differences == []


def test_a_snapshot_that_was_put_aside_does_not_stand_in_for_one_that_is_gone(feed):
    feed.set("destination.mode = replace")
    feed.upload("monday.json", [1], modified=100)
    feed.run()
    feed.upload("tuesday.json", ["x", "y"], modified=200)
    feed.run()
    feed.undo("tuesday.json")
    (feed.source / "monday.json").unlink()

    assert "monday.json" in refusal(feed, AS_TEXT)


def test_lineage_that_is_turned_on_late_covers_the_earlier_files(feed):
    feed.upload("a.json", [1, 2])
    feed.upload("b.json", [3])
    feed.run()
    feed.set("destination.lineage = true")
    with pytest.raises(IcefeedError, match="icefeed rebuild"):
        feed.undo("a.json")

    feed.rebuild()
    feed.undo("a.json")
    feed.rebuild()

    assert feed.ids() == [3]
    assert feed.verify().differences == []


@pytest.mark.with_sql
@pytest.mark.platform
@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_column_that_partitions_the_table_can_change_its_type(feed):
    fields = "source.schema = [{ name: id, type: int }, { name: day, type: %s }]"
    feed.set(fields % "string", "destination.partitions = [day]")
    feed.send_records("a.json", {"id": 1, "day": "2026-01-05"})
    feed.run()
    before = feed.version()

    feed.set(fields % "date").rebuild()
    feed.send_records("b.json", {"id": 2, "day": "2026-01-06"})
    feed.run()

    days = {1: date(2026, 1, 5), 2: date(2026, 1, 6)}
    assert feed.by_id("day") == days
    assert dict(feed.sql("SELECT id, day FROM {t} WHERE day > DATE '2026-01-01'")) == days
    feed.roll_back(before)
    feed.undo()
    assert feed.by_id("day") == {1: "2026-01-05"}

    feed.set("source.schema = [{ name: id, type: int }]", "destination.partitions = []").rebuild()
    feed.maintain("destination.maintenance.max_snapshots = 1")
    kept = {"day": None} if feed.format == "iceberg" else {}
    assert [row.asDict() for row in feed.sql("SELECT * FROM {t}")] == [{"id": 1, **kept}]


def test_each_version_of_a_name_is_read_from_the_archive_and_keeps_its_own_rejects(feed):
    feed.set("source.file.on_overwrite = append", "destination.lineage = true")
    feed.upload("export.json", [1, "a"], modified=100)
    feed.run()
    feed.set(MOVES.format(feed.folder / "done"), AS_TEXT).rebuild()
    feed.run()
    feed.upload("export.json", [2, "b"], modified=200)
    feed.run()
    assert not (feed.source / "export.json").exists()

    feed.set("source.schema = [{ name: id, type: int }]").rebuild()
    feed.retry()

    assert (feed.ids(), feed.rejected_ids()) == ([1, 2], ["a", "b"])
    assert feed.verify().differences == []
    assert feed.ledger("action", "rows_rejected")[-2:] == [("retry", 1), ("retry", 1)]


def test_files_that_are_gone_or_changed_are_named_and_nothing_changes(feed):
    feed.set("destination.lineage = true")
    for name, id_ in {"a.json": 1, "b.json": 2, "c.json": 3}.items():
        feed.upload(name, [id_])
    feed.write("empty.json", "\n")
    feed.run()
    (feed.source / "a.json").unlink()
    (feed.source / "empty.json").unlink()
    feed.upload("b.json", [20])

    message = refusal(feed, AS_TEXT)

    assert [line.rpartition("/")[2] for line in message.splitlines()[1:]] == ["a.json", "b.json"]
    feed.upload("b.json", [2])
    feed.undo("a.json")
    feed.rebuild(AS_TEXT)
    assert feed.ids() == ["2", "3"]


def test_a_file_that_the_new_config_cannot_read_stops_the_rebuild(feed):
    feed.upload("a.json", [1])
    feed.upload("b.json", [2**20])
    feed.run()
    before = files_below(feed.warehouse)

    message = refusal(
        feed, "source.schema = [{ name: id, type: int, max: 100 }]", "source.bad_rows = skip_file"
    )

    assert "b.json" in message
    assert files_below(feed.warehouse) == before


def test_new_content_that_is_to_replace_a_file_is_read_in_its_place(feed):
    feed.upload("c.json", [3], modified=100)
    feed.run()
    feed.set("source.file.on_overwrite = replace", "destination.lineage = true")
    feed.upload("c.json", [30], modified=200)
    assert "icefeed rebuild" in feed.run().files[0].error
    feed.upload("a.json", [1], modified=100)
    feed.upload("b.json", [2], modified=100)
    feed.run()
    feed.upload("a.json", ["x"], modified=200)
    feed.run()
    feed.upload("b.json", ["y"], modified=200)

    feed.set(AS_TEXT).rebuild()
    feed.run()

    assert feed.ids() == ["30", "x", "y"]
    assert feed.status().is_well
    assert feed.verify().differences == []


@pytest.mark.parametrize("has_run", [True, False])
def test_an_export_that_has_overwritten_the_tables_snapshot_takes_its_place(feed, has_run):
    feed.set("destination.mode = replace")
    feed.upload("export.json", [1], modified=100)
    feed.run()
    feed.upload("export.json", ["x"], modified=200)
    if has_run:
        assert feed.run().set_aside

    feed.set(AS_TEXT).rebuild()

    assert feed.ids() == ["x"]
    assert feed.run().file_count == 0
    assert feed.status().is_well
    assert feed.verify().differences == []


def test_deliveries_stay_as_they_landed_and_can_still_be_replaced(feed):
    feed.set('source.delivery.folder = "dt=*"', "destination.mode = replace_delivery")
    feed.set("destination.lineage = true")
    for folder, id_ in {"dt=1": 1, "dt=2": 2}.items():
        feed.upload(f"{folder}/a.json", [id_], modified=100)
        feed.write(f"{folder}/_SUCCESS", "", modified=101)
    feed.run()

    feed.set(AS_TEXT).rebuild()
    assert feed.run().file_count == 0
    feed.upload("dt=1/a.json", ["x"], modified=200)
    feed.write("dt=1/_SUCCESS", "", modified=201)
    feed.run()

    assert feed.ids() == ["2", "x"]


@pytest.mark.both_formats
@pytest.mark.parametrize("has_lineage", [False, True])
@pytest.mark.parametrize("has_expired", [False, True])
def test_another_writers_row_goes_only_if_that_is_asked_for(feed, has_lineage, has_expired):
    feed.set(f"destination.lineage = {has_lineage}")
    feed.upload("a.json", [1])
    feed.run()
    feed.insert(100)
    feed.upload("b.json", [2])
    feed.run()
    if has_expired and feed.format == "delta":
        faults.trim_log(feed, "")
    elif has_expired:
        feed.maintain("destination.maintenance.max_snapshots = 1")

    assert "--whole" in refusal(feed)
    assert "--whole" in refusal(feed, dry_run=True)

    feed.rebuild(whole=True)
    feed.rebuild()
    assert feed.ids() == [1, 2]
    assert feed.verify().differences == []


@pytest.mark.parametrize("has_lineage", [False, True])
def test_a_value_that_another_writer_has_changed_is_kept(feed, has_lineage):
    feed.set(f"destination.lineage = {has_lineage}")
    feed.upload("a.json", [1])
    feed.run()
    table = feed.iceberg()
    table.overwrite(
        pa.Table.from_pylist([feed.rows()[0] | {"note": "checked"}], table.schema().as_arrow())
    )

    assert "was not written by icefeed" in refusal(feed)


def test_rows_that_were_deleted_come_back_and_an_expired_history_is_no_obstacle(feed):
    feed.set("destination.lineage = true")
    feed.upload("a.json", [1, 2])
    feed.run()
    feed.iceberg().delete("id = 1")
    feed.rebuild()
    assert feed.ids() == [1, 2]

    feed.upload("b.json", [3])
    feed.run()
    feed.maintain("destination.maintenance.max_snapshots = 1")
    feed.rebuild("destination.lineage = false")
    assert feed.ids() == [1, 2, 3]


def test_another_jobs_rows_stop_a_rebuild_until_they_are_undone(feed):
    feed.set("destination.lineage = true")
    feed.upload("a.json", [1])
    feed.run()
    (feed.folder / "other").mkdir()
    (feed.folder / "other/b.json").write_text('{"id": 2}')
    other = (
        "name = other",
        f'source.file {{ path = "{feed.folder}/other", include_existing = true }}',
    )
    feed.run(*other)

    assert "the job 'other'" in refusal(feed, whole=True)

    feed.undo("b.json", overrides=other)
    feed.rebuild()
    assert feed.ids() == [1]


@pytest.mark.both_formats
@pytest.mark.both_engines
@pytest.mark.parametrize("point", ["after_rebuild_step", "before_ledger", "before_rows"])
def test_a_row_that_another_writer_adds_during_the_rebuild_stays(feed, point):
    feed.upload("a.json", [1])
    feed.run()
    faults.at(point, lambda: feed.insert(100))

    with pytest.raises(IcefeedError, match="another writer"):
        feed.rebuild("destination.lineage = true")

    assert feed.ids() == [1, 100]


def test_a_file_that_the_job_loads_during_the_rebuild_is_rebuilt_too(payments):
    payments.upload("3.json", [3])
    faults.at("after_rebuild_step", payments.run)

    payments.rebuild(AS_DECIMAL)

    assert payments.by_id("amount") == EXACT | {3: None}


def test_a_job_that_keeps_loading_ends_the_rebuild_with_advice(feed, monkeypatch):
    feed.upload("0.json", [0])
    feed.run()

    def load_another(point, *_):
        if point == "after_rebuild_step":
            feed.upload(f"{len(feed.ids())}.json", [len(feed.ids())])
            feed.run()

    monkeypatch.setattr(hooks, "observers", [load_another])
    with pytest.raises(IcefeedError, match="Stop the job"):
        feed.rebuild(AS_TEXT)
    assert feed.ids() == [0, 1, 2, 3]


@pytest.mark.both_formats
@pytest.mark.both_engines
@pytest.mark.parametrize("point", ["after_rebuild_step", *faults.BATCH_POINTS])
def test_a_crash_leaves_the_old_table_or_the_new_one(feed, point):
    feed.send_records("a.json", {"id": 1, "note": "old"}, {"id": "x"}, {"id": 2, "note": "long"})
    feed.run()
    mended = (
        "source.schema = [{ name: id, type: string }, { name: note, type: string, one_of: [old] }]"
    )
    faults.at(point, faults.crash)

    with pytest.raises(faults.Crash):
        feed.rebuild(mended)

    if point == "after_rows":
        feed.set(mended)
    feed.run()
    expected = (["1", "x"], [2]) if point == "after_rows" else ([1, 2], ["x"])
    assert (feed.ids(), feed.rejected_ids()) == expected
    feed.set(mended).rebuild()
    assert (feed.ids(), feed.rejected_ids()) == (["1", "x"], [2])
    assert feed.verify().differences == []


@pytest.mark.parametrize(
    "point", ["after_rebuild_step", pytest.param("after_ledger", marks=pytest.mark.long)]
)
def test_the_command_is_killed_and_run_again(payments, processes, point):
    rounded = payments.by_id("amount")
    payments.set(AS_DECIMAL)
    fault = "-m", "tests.support.faults", point, "kill", "0"
    assert processes.python(*fault, "rebuild", payments.conf, cwd=ROOT).wait() == -signal.SIGKILL
    assert payments.by_id("amount") == rounded

    again = processes.icefeed("rebuild", payments.conf)

    assert again.wait() == 0
    assert again.out.splitlines() == [
        "Rebuilt the table from 2 files: 2 rows, 0 rejects.",
        "  change amount from double to decimal(20,8)",
    ]
    assert payments.by_id("amount") == EXACT


@pytest.mark.long
@pytest.mark.parametrize("way", ["delta"])
@pytest.mark.with_sql
def test_upkeep_deletes_a_draft_that_a_kill_has_left_a_day_ago_and_no_other_folder(feed):
    feed.upload("a.json", [1])
    feed.run()
    start = f"{feed.table}-draft-{feed.delta().metadata().id[:8]}"
    old, young = (f"{start}-{int(seconds)}-0123abcd" for seconds in (1000, time.time()))
    names = [old, young, f"{feed.table}-draft-00000000-1000-0123abcd", f"{start}-mine"]
    for name in names:
        (feed.place().parent / name / "draft").mkdir(parents=True)

    feed.maintain()

    assert [name for name in names if not (feed.place().parent / name).exists()] == [old]


def test_a_branch_that_would_lose_a_column_stops_the_rebuild_and_a_tag_does_not(payments):
    head, rows = payments.version(), payments.rows()
    payments.iceberg().manage_snapshots().create_branch(head, "audit").commit()
    assert "The branch 'audit'" in refusal(payments, AS_DECIMAL)

    payments.iceberg().manage_snapshots().remove_branch("audit").create_tag(head, "kept").commit()
    payments.set(AS_DECIMAL).rebuild()
    payments.maintain("destination.maintenance.max_snapshots = 1")

    assert payments.iceberg().scan(snapshot_id=head).to_arrow().to_pylist() == rows
