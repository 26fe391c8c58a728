"""The redo loop, on real files and real Parquet output, with tasks run in this process."""

import gzip
from datetime import UTC

import pyarrow.parquet as pq
import pytest

from icefeed.errors import IcefeedError, WorkerDied
from icefeed.formats.bytes import streams
from icefeed.formats.plan import FormatOptions, ReadPlan
from icefeed.formats.reader import Piece
from icefeed.storage.files import SourceFile, local_path
from icefeed.storage.local import LocalStore
from icefeed.worker import reading, rounds, tasks
from icefeed.worker.layout import TableLayout
from icefeed.worker.rejects import REJECTS_SCHEMA, RejectRows
from icefeed.worker.work import Work, write_files
from tests.support.feed import lines_of
from tests.support.reading import schema_of

SCHEMA = schema_of(id="int")


class InProcess:
    def __init__(self, folder):
        self.folder = folder
        self.kept = {}
        self.plan = ReadPlan(FormatOptions("json"), SCHEMA, UTC, f"file://{folder}")
        self.dropped = 0
        self.is_deadly = lambda task: False

    def stage(self, contents, after_listing=lambda: None):
        for name, content in contents.items():
            (self.folder / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        files = sorted(LocalStore().list(str(self.folder), lambda _: True), key=lambda f: f.url)
        after_listing()
        pieces = [
            piece
            for file in files
            for piece in tasks.split_file(file, self.plan.options, LocalStore())
        ]
        packed = [tasks.Task(tuple(pieces[i : i + 3])) for i in range(0, len(pieces), 3)]
        return {result.file.name: result for result in rounds.stage(packed, self, self.plan)}

    def run(self, batch):
        if any(map(self.is_deadly, batch)):
            raise WorkerDied
        work = Work(self.plan, LocalStore(), RejectRows(REJECTS_SCHEMA, "job", 1))
        layouts = [
            TableLayout(schema, 0, (), {}, {}, f"{self.folder}/out/", LocalStore())
            for schema in (SCHEMA, REJECTS_SCHEMA)
        ]
        receipts = [write_files(task, work, *layouts) for task in batch]
        self.kept |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt):
        self.dropped += 1
        del self.kept[receipt.task_id]

    def values(self, kind, column):
        files = [file for receipt in self.kept.values() for file in getattr(receipt, kind)]
        tables = [pq.read_table(local_path(file.url)) for file in files]
        return sorted(value for table in tables for value in table[column].to_pylist())


@pytest.fixture
def runner(tmp_path):
    return InProcess(tmp_path)


@pytest.mark.parametrize(("held_bytes", "dropped"), [(0, 1), (2**20, 0)])
def test_a_file_that_breaks_late_contributes_nothing(runner, monkeypatch, held_bytes, dropped):
    monkeypatch.setattr(reading, "_HELD_BYTES", held_bytes)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1000)
    monkeypatch.setattr("icefeed.formats.json.lines.HEAD_BYTES", 1000)
    cut_off = gzip.compress(lines_of(["bad", *range(100, 9000)]).encode())[:-10]
    results = runner.stage({"a": lines_of([1, "x"]), "b": cut_off, "c": lines_of([2])})
    assert [results[name].outcome for name in "abc"] == ["loaded", "failed", "loaded"]
    assert runner.values("row_files", "id") == [1, 2]
    assert runner.values("reject_files", "record") == ['{"id": "x"}']
    assert runner.dropped == dropped


def test_a_split_file_loads_once_and_its_rejects_have_the_files_line_numbers(runner, monkeypatch):
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 1000)
    ids = [f"bad{n}" if n % 250 == 0 else n for n in range(1, 1001)]
    zipped = gzip.compress(lines_of(range(2000, 4000)).encode())
    results = runner.stage({"a": lines_of(ids), "b": zipped, "c": lines_of(["bad"] * 500)})
    assert sum(len(receipt.pieces) for receipt in runner.kept.values()) > 10
    assert runner.values("row_files", "id") == [n for n in range(1, 1001) if n % 250] + [
        *range(2000, 4000)
    ]
    assert runner.values("reject_files", "line") == [250, 500, 750, 1000]
    assert (results["a"].rows_loaded, results["a"].rows_rejected) == (996, 4)
    assert results["c"].error == "every row is bad; line 1, field id: 'bad' is not a number"


def test_a_file_deleted_since_the_listing_is_gone_not_failed(runner):
    results = runner.stage({"a": lines_of([1]), "b": ""}, (runner.folder / "a").unlink)
    assert [result.outcome for result in results.values()] == ["gone", "empty"]


def test_no_file_is_blamed_when_workers_die_without_one(runner):
    runner.is_deadly = lambda task: True
    with pytest.raises(IcefeedError, match="die even when they have no file"):
        runner.stage({"a": lines_of([1]), "b": lines_of([2])})


def test_a_worker_that_dies_once_costs_no_file(runner):
    deaths = [True]
    runner.is_deadly = lambda task: deaths and deaths.pop()
    assert runner.stage({"a": lines_of([1])})["a"].outcome == "loaded"


@pytest.mark.parametrize(
    ("megabytes", "sizes"),
    [([0.001] * 10, [10]), ([20] * 10, [5, 5]), ([100] * 8, [2, 2, 2, 2]), ([900, 1, 1], [1, 2])],
)
def test_tasks_are_packed_by_size_and_keep_the_order(megabytes, sizes):
    pieces = [
        Piece(SourceFile(f"file:///{n}", int(mb * 2**20), 0)) for n, mb in enumerate(megabytes)
    ]
    packed = tasks.pack(pieces, cores=2)
    assert [len(task.pieces) for task in packed] == sizes
    assert [piece for task in packed for piece in task.pieces] == pieces


@pytest.mark.parametrize(("cores", "tasks_a_core"), [(100, 4), (200, 2)])
def test_a_large_cluster_gets_fewer_tasks_for_each_core(cores, tasks_a_core):
    pieces = [Piece(SourceFile(f"file:///{n}", 50 * 2**20, 0)) for n in range(20 * cores)]
    assert len(tasks.pack(pieces, cores)) == tasks_a_core * cores
