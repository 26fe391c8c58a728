"""Keeps rows on disk in runs that are sorted by key, so that a task can read a range of keys."""

import math
import random
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import pyarrow as pa

from icefeed.engines.local.merging.folder import blaming_the_folder
from icefeed.engines.local.merging.keys import Key, key_at, key_columns, sorted_by_key

_MB = 1024**2
_RUN_WEIGHT = 64 * _MB
_LARGEST_RANGE_WEIGHT = 64 * _MB
# Below this a second task costs more than it saves, and leaves a smaller data file.
_SMALLEST_RANGE_WEIGHT = 24 * _MB
# What a row costs a merge besides its values, in bytes of indexes and flags.
_ROW_WEIGHT = 64
_SAMPLES_PER_RUN = 128


@dataclass(frozen=True)
class SortedRun:
    """An Arrow file of at least one row, sorted by key."""

    path: Path
    keys: Sequence[str]
    row_count: int
    first: Key
    last: Key

    def read(self) -> pa.RecordBatch:
        """Maps the rows into memory. Only those that are then used are read from the disk."""
        with pa.memory_map(str(self.path)) as file:
            return pa.ipc.open_file(file).get_batch(0)


@dataclass(frozen=True)
class KeyRange:
    """The keys from `low` up to, but without, `high`. None leaves that end open."""

    low: Key | None = None
    high: Key | None = None

    @classmethod
    def of_number(cls, number: int) -> "KeyRange":
        """Returns the range of one key, which is a single integer."""
        return cls(((False, number),), ((False, number + 1),))

    def may_overlap(self, run: SortedRun) -> bool:
        if self.low is not None and run.last < self.low:
            return False
        return self.high is None or run.first < self.high

    def rows_in(self, run: SortedRun) -> pa.RecordBatch:
        """Returns a copy of the run's rows in this range.

        The system maps far more of a file than is used, so only one is to be mapped at a time.
        """
        rows = run.read()
        key_of = partial(key_at, key_columns(rows, run.keys))
        places = range(len(rows))
        start = 0 if self.low is None else bisect_left(places, self.low, key=key_of)
        stop = len(rows) if self.high is None else bisect_left(places, self.high, key=key_of)
        return pa.concat_batches([rows[:0], rows[start:stop]])


@dataclass(frozen=True)
class SpooledRange:
    """The rows that some runs have in a range of keys. It is small enough to send to a task."""

    schema: pa.Schema
    runs: Sequence[SortedRun]
    key_range: KeyRange

    def read(self) -> pa.Table:
        batches = map(self.key_range.rows_in, self.runs)
        return pa.Table.from_batches(batches, self.schema).combine_chunks()


@dataclass(frozen=True)
class Spool:
    """Rows of one schema on disk, with samples that tell how they are spread over the keys."""

    schema: pa.Schema
    runs: Sequence[SortedRun] = ()
    samples: Sequence[tuple[Key, float]] = ()
    """Some of the keys, each with the weight of the rows that it stands for."""

    @classmethod
    def joined(cls, schema: pa.Schema, spools: Sequence["Spool"]) -> "Spool":
        runs = [run for spool in spools for run in spool.runs]
        return cls(schema, runs, [sample for spool in spools for sample in spool.samples])

    def select(self, key_range: KeyRange) -> SpooledRange:
        return SpooledRange(self.schema, list(filter(key_range.may_overlap, self.runs)), key_range)

    def delete(self) -> None:
        for run in self.runs:
            run.path.unlink(missing_ok=True)


class SpoolWriter:
    """Writes rows into the runs of a new spool."""

    def __init__(self, folder: Path, schema: pa.Schema, keys: Sequence[str]) -> None:
        self._folder = folder
        self._schema = schema
        self._keys = keys
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_weight = 0
        self._runs: list[SortedRun] = []
        self._samples: list[tuple[Key, float]] = []

    def write(self, rows: pa.RecordBatch) -> None:
        """Takes the schema's columns of these rows, which may have field ids or be NOT NULL."""
        if not len(rows):
            return
        rows = rows.select(self._schema.names).cast(self._schema)
        self._waiting.append(rows)
        self._waiting_weight += rows.nbytes + len(rows) * _ROW_WEIGHT
        if self._waiting_weight >= _RUN_WEIGHT:
            self._write_run()

    def finish(self) -> Spool:
        if self._waiting:
            self._write_run()
        return Spool(self._schema, self._runs, self._samples)

    def _write_run(self) -> None:
        rows = pa.concat_batches(self._waiting)
        self._waiting = []
        rows = sorted_by_key(rows, self._keys)
        path = self._folder / f"{uuid.uuid4().hex}.arrow"
        with blaming_the_folder(path), pa.ipc.new_file(str(path), self._schema) as file:
            file.write_batch(rows)

        key_of = partial(key_at, key_columns(rows, self._keys))
        self._runs.append(SortedRun(path, self._keys, len(rows), key_of(0), key_of(len(rows) - 1)))
        # Runs are often alike. From one fixed start, all would give much the same samples.
        step = math.ceil(len(rows) / _SAMPLES_PER_RUN)
        sampled = range(random.randrange(step), len(rows), step)
        self._samples += [(key_of(row), self._waiting_weight / len(sampled)) for row in sampled]
        self._waiting_weight = 0


def split_keys(spools: Sequence[Spool], cores: int) -> list[KeyRange]:
    """Cuts all keys into ranges that hold about equal shares of these spools, and fit in memory.

    The rows of one key always stay together, however many they are.
    """
    samples = sorted(sample for spool in spools for sample in spool.samples)
    total = sum(weight for _, weight in samples)
    waves = math.ceil(total / (cores * _LARGEST_RANGE_WEIGHT))
    share = total / max(min(waves * cores, total // _SMALLEST_RANGE_WEIGHT), 1)
    cuts: list[Key] = []
    weight_since_cut = 0.0
    for (previous_key, weight), (key, _) in pairwise(samples):
        weight_since_cut += weight
        if weight_since_cut >= share and key != previous_key:
            cuts.append(key)
            weight_since_cut = 0
    return [KeyRange(low, high) for low, high in pairwise([None, *cuts, None])]
