"""The local engine's `Merger`: the steps from a batch's spooled records to a staged change."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.engines.local.changes import LocalChange, RemovedRows, RowRemover
from icefeed.engines.local.merging import changing, records
from icefeed.engines.local.merging.changing import MergeReceipt, RangeRows
from icefeed.engines.local.merging.key_filter import KeyFilter, build_filter
from icefeed.engines.local.merging.new_files import NewFiles
from icefeed.engines.local.merging.reader import RecordReader
from icefeed.engines.local.merging.records import RecordReading
from icefeed.engines.local.merging.scanner import Files, scan_files, with_possible_keys
from icefeed.engines.local.merging.scanning import PLACE_SCHEMA, Scan
from icefeed.engines.local.merging.spool import KeyRange, Spool, split_keys
from icefeed.engines.local.table import LocalTable
from icefeed.errors import IcefeedError, NeedsSpark, WorkerDied
from icefeed.feed.engine import Engine, Refused, Staging
from icefeed.feed.merging import Remembered
from icefeed.merge.rules import MergeRules
from icefeed.schema.types import Struct, plain_arrow
from icefeed.tables.merge_counts import MergeCounts
from icefeed.tables.staged import Staged, StagedFiles, StaleStaging
from icefeed.tables.table import Table
from icefeed.worker.work import Work

_MOST_RANGES_PER_TASK = 16


class LocalMerger:
    """Merges the records that a reader holds, as often as other writers make that necessary."""

    def __init__(
        self, engine: Engine, staging: Staging, reading: RecordReading, reader: RecordReader
    ) -> None:
        """Raises NeedsSpark if the table or `update_when` is not one for this engine."""
        self._engine = engine
        self._staging = staging
        self._reading = reading
        self._folder = reading.folder
        self._reader = reader
        self._key_reader: RecordReader | None = None
        self._table = _local(staging.tables.destination)
        self._table.row_remover(staging.info)
        columns = staging.columns
        self._update_when = columns.update_when(staging.work.plan.row_schema, staging.info.schema)
        if columns.settings.destination.update_when and not self._update_when:
            raise NeedsSpark("destination.update_when is not a simple condition")
        self._new_files: list[NewFiles] = []
        """What has been written for the change in hand. It goes with the batch, unless kept."""

    def newest_order(self, rules: MergeRules) -> pa.Scalar | None:
        orders = self._engine.map(partial(records.newest_order, rules), self._records.runs)
        known = [order for order in orders if order.is_valid]
        return pc.max(pa.array(known)) if known else None

    def key_reader(self, work: Work) -> RecordReader:
        key_schema = pa.schema(map(self._reading.schema.field, self._reading.keys))
        reading = replace(self._reading, work=work, schema=key_schema)
        self._key_reader = RecordReader(self._engine, self._staging, reading)
        return self._key_reader

    def stage_change(
        self, rules: MergeRules, remembered: Remembered | None, counts: MergeCounts
    ) -> Staged:
        change = self._merge(rules, remembered, counts)
        merge_again = partial(self._merge_again, rules, remembered, counts)
        return self._table.stage_change(self._staging.info, change, merge_again)

    def stage_remembered(self, rules: MergeRules, remembered: Remembered) -> Staged | None:
        table = _local(remembered.table)
        info = table.info()
        layout = self._start_files(table).through(table.layout(info))
        write = partial(changing.write_remembered, rules, remembered.rows, layout)
        ranges = split_keys([self._records], self._engine.cores)
        written = self._engine.map(write, [self._records.select(keys) for keys in ranges])
        files = list(chain.from_iterable(written))
        if rules.is_truncating and rules.truncated_at:
            truncation = remembered.rows.from_truncation(rules.truncated_at)
            files += changing.write_plain_rows(truncation, layout)
        return StagedFiles(info, files) if files else None

    def hand_over_files(self) -> None:
        """Leaves the files of what has been staged to the tables, which commit or discard them."""
        for files in self._new_files:
            files.keep()
        self._new_files = []

    @cached_property
    def _records(self) -> Spool:
        return self._reader.records()

    @cached_property
    def _key_filter(self) -> KeyFilter:
        build = partial(build_filter, keys=self._reading.keys, folder=self._folder)
        (key_filter,) = self._engine.map(build, [self._records.runs])
        return key_filter

    def _merge(
        self, rules: MergeRules, remembered: Remembered | None, counts: MergeCounts
    ) -> LocalChange:
        """Makes the change for the table as last refreshed, and sets `counts`. Raises Refused."""
        table = self._table
        head_id = table.head_id()
        remover = table.row_remover(self._staging.info)
        remover = replace(remover, layout=self._start_files(table).through(remover.layout))
        with ExitStack() as until:
            files, stored = self._scan_table(rules)
            until.callback(stored.delete)
            remembered_keys = self._scan_remembered(rules, remembered)
            until.callback(remembered_keys.delete)
            spools = [self._records, stored, remembered_keys, self._kept_keys(rules)]
            ranges = [
                RangeRows(*(spool.select(keys) for spool in spools))
                for keys in split_keys(spools, self._engine.cores)
            ]
            merge = partial(
                changing.merge_ranges, rules, self._update_when, remover.layout, self._folder
            )
            merged = self._engine.map(merge, _pack(ranges, self._engine.cores))
        if refusals := [refusal for one in merged for refusal in one.refusals]:
            raise Refused(refusals)
        counts.set_to_sum(part for one in merged for part in one.counts)
        new_files = [file for one in merged for file in one.files]
        return LocalChange(head_id, new_files, self._remove_rows(remover, files, merged))

    def _merge_again(
        self, rules: MergeRules, remembered: Remembered | None, counts: MergeCounts
    ) -> LocalChange:
        """Makes the change anew in the middle of its commit, since another writer came first."""
        self._new_files = []  # Those of a try that has failed must not be kept with this one's.
        if remembered:
            remembered.table.refresh()
        try:
            with explaining_deaths():
                change = self._merge(rules, remembered, counts)
        except Refused as refused:
            raise StaleStaging("another writer has changed rows that it merges") from refused
        self.hand_over_files()
        return change

    def _scan_table(self, rules: MergeRules) -> tuple[Files, Spool]:
        """Spools the stored rows that the merge needs, and returns the files that were read too."""
        columns = rules.stored_columns
        scan = Scan(columns, pa.schema([*plain_arrow(columns), *PLACE_SCHEMA]), rules.keys)
        files: Files = self._table.files()
        if files and not rules.reads_all_keys:
            scan = replace(scan, key_filter=self._key_filter)
            key_fields = [columns.by_name[name] for name in rules.keys]
            files = with_possible_keys(files, self._key_filter, key_fields)
        return files, scan_files(self._engine, scan, files, self._table.stores, self._folder)

    def _scan_remembered(self, rules: MergeRules, remembered: Remembered | None) -> Spool:
        """Spools what `<table>_deletes` has of the batch's keys, or of all for a truncation."""
        if remembered is None or not remembered.table.has_rows():
            return Spool(rules.remembered_schema)
        table = _local(remembered.table)
        rows = remembered.rows
        to_keys = partial(rows.to_keys, rules)
        scan = Scan(rows.columns_to_read, rules.remembered_schema, rules.keys, convert=to_keys)
        files: Files = table.files()
        if not rules.is_truncating:
            key = rows.schema.by_name[rows.key_column].type
            assert isinstance(key, Struct)
            members = zip(rows.key_members, rules.keys, strict=True)
            key_fields = [replace(key.by_name[member], name=name) for member, name in members]
            scan = replace(scan, key_filter=self._key_filter)
            files = with_possible_keys(files, self._key_filter, key_fields)
        return scan_files(self._engine, scan, files, table.stores, self._folder)

    def _kept_keys(self, rules: MergeRules) -> Spool:
        if self._key_reader and rules.deletes_missing:
            return self._key_reader.records()
        return Spool(rules.key_schema)

    def _remove_rows(
        self, remover: RowRemover, files: Files, merged: Sequence[MergeReceipt]
    ) -> list[RemovedRows]:
        places = Spool.joined(PLACE_SCHEMA, [one.removed for one in merged])
        changed = {number for one in merged for number in one.changed_files}
        tasks = [
            (file, places.select(KeyRange.of_number(number)))
            for number, file in enumerate(files)
            if number in changed
        ]
        return self._engine.map(partial(changing.remove_rows, remover), tasks)

    def _start_files(self, table: LocalTable) -> NewFiles:
        files = NewFiles(self._folder, table.remove)
        self._staging.cleanup.enter_context(closing(files))
        self._new_files.append(files)
        return files


@contextmanager
def explaining_deaths() -> Iterator[None]:
    """Turns a worker's death into an error for the user, once no source file can be the cause."""
    try:
        yield
    except WorkerDied as death:
        raise IcefeedError(
            f"A worker died while it compared keys with the table's: {death}. The table was not "
            "changed. Allow each core 1 GB of memory. All records of one key must fit in that, so "
            "if one key has millions, lower source.file.max_bytes_per_trigger."
        ) from death


def _pack(ranges: Sequence[RangeRows], cores: int) -> list[Sequence[RangeRows]]:
    """Gives each task several neighbouring ranges, so that its data files are not small."""
    waves = math.ceil(len(ranges) / (cores * _MOST_RANGES_PER_TASK))
    step = math.ceil(len(ranges) / (waves * cores))
    return [ranges[start : start + step] for start in range(0, len(ranges), step)]


def _local(table: Table) -> LocalTable:
    assert isinstance(table, LocalTable)
    return table
