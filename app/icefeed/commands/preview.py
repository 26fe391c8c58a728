"""A load without a table: the same readers, conform step and transforms, without workers."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from icefeed.commands.check import inspect_tables
from icefeed.config.settings import Settings
from icefeed.errors import BrokenFile, IcefeedError, WorkerDied
from icefeed.events import Events
from icefeed.feed.engine import Engine, Sql
from icefeed.feed.read_loop import ReadLoop
from icefeed.feed.report import FileReport, Reporter
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.fields import as_configured, as_wanted_by, fields_to_load
from icefeed.feed.schema.opening import columns_for
from icefeed.feed.schema.sampling import computed_columns
from icefeed.feed.source import Source
from icefeed.formats.isolation import read_apart
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.ledger.skips import SKIPS, is_set_aside
from icefeed.logs import counted, log
from icefeed.schema.own_columns import CHANGE_OP, STAMPS
from icefeed.schema.types import Struct, arrow_schema, plain_arrow
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import Store
from icefeed.worker.positions import POSITION, RefusedRows
from icefeed.worker.reading import read_piece
from icefeed.worker.receipts import FileResult, Outcome, combine, described, result_of
from icefeed.worker.rejects import REJECTS_SCHEMA, RejectRows
from icefeed.worker.tasks import ranked

_MOST_REJECTS_LOGGED = 20
_MOST_FILES_THAT_ADD = 1000
_MOST_BYTES_FOR_SQL = 64 * 1024**2  # They pass through this process.
_REJECT_COLUMNS = ("path", "member", "line", "field", "code", "reason", "record")


@dataclass(frozen=True)
class Preview:
    """What a load would put in the table and in its rejects."""

    rows: pa.Table
    rejects: pa.Table
    files: list[FileReport]
    set_aside: bool
    """Whether any row or file would not load."""


@dataclass(frozen=True)
class _Read:
    """What one file gives. Its rows wait in `spool`, since it may yet fail at its very end."""

    result: FileResult
    first_rejects: list[str]
    rejects: list[pa.RecordBatch]
    spool: Path

    def batches(self) -> Iterator[pa.RecordBatch]:
        """With their positions."""
        if self.result.outcome == Outcome.LOADED:
            with pa.OSFile(str(self.spool)) as stream:
                yield from pa.ipc.open_stream(stream)


@dataclass(frozen=True)
class _SpoolingReader:
    """Reads files without workers, and spools their rows to a temporary folder."""

    source: Source
    folder: Path
    keeps_rejects: bool

    def read(
        self,
        piece: Piece,
        plan: ReadPlan,
        refusals: Sequence[RefusedRows] = (),
        limit: int | None = None,
    ) -> _Read:
        """Reads the whole file, and spools at most `limit` rows over the last file of its rank."""
        spool = self.folder / str(piece.rank)
        store = self.source.stores(piece.file.url)
        read = partial(
            read_to_spool, piece, plan, store, refusals, limit, spool, self.keeps_rejects
        )
        try:
            return read_apart(plan.options.format, read)
        except BrokenFile as death:
            return _Read(result_of(piece.file, death), [], [], spool)


class _NewFieldsLoop(ReadLoop[Struct]):
    """The read loop that finds what `new_fields = add` makes of a schema. It keeps no rows.

    It runs before any row is shown, since rows that have been streamed cannot get a new column.
    """

    def __init__(
        self,
        settings: Settings,
        reader: _SpoolingReader,
        files: Sequence[SourceFile],
        schema: Struct,
    ) -> None:
        super().__init__(Columns(settings, "the table", None, None))
        self._settings = settings
        self._reader = reader
        self._files = files
        self._schema = schema

    def _plan_pass(self) -> ReadPlan:
        return _plan_for_records(self._settings, self._reader.source, self._schema)

    def _read(self, plan: ReadPlan, refusals: list[RefusedRows]) -> list[FileResult]:
        return [self._reader.read(Piece(file), plan, limit=0).result for file in self._files]

    def _add_fields(self, results: Sequence[FileResult], only: Collection[str] | None) -> bool:
        before = self._schema
        self._schema = as_wanted_by(results, before, self._settings.destination.format, only=only)
        return self._schema != before

    def _finish(self, results: list[FileResult], refusals: list[RefusedRows]) -> Struct:
        return self._schema


class _TransformLoop(ReadLoop[pa.Table]):
    """The read loop that gives the table's rows for a group of files, and alters no table."""

    # These belong to the pass in hand.
    reads: list[_Read]
    _table_schema: Struct
    _plan: ReadPlan

    def __init__(
        self,
        columns: Columns,
        sql: Sql | None,
        reader: _SpoolingReader,
        files: Sequence[SourceFile],
        stored_schema: Struct | None,
        records: Struct,
    ) -> None:
        """`stored_schema` is the table's, if that exists. `records` is what files are read into."""
        super().__init__(columns)
        self._sql = sql
        self._reader = reader
        self._pieces = ranked([Piece(file) for file in files])
        self._stored_schema = stored_schema
        self._records = records

    def _plan_pass(self) -> ReadPlan:
        self._table_schema = self._columns.planned(self._stored_schema, self._records)
        schemas = self._columns.reading(self._table_schema, self._records)
        self._plan = self._reader.source.plan(*schemas)
        return self._plan

    def _read(self, plan: ReadPlan, refusals: list[RefusedRows]) -> list[FileResult]:
        self.reads = [self._reader.read(piece, plan, refusals) for piece in self._pieces]
        return [read.result for read in self.reads]

    def _add_fields(self, results: Sequence[FileResult], only: Collection[str] | None) -> bool:
        return False  # _NewFieldsLoop has fixed the records' schema for all groups.

    def _finish(self, results: list[FileResult], refusals: list[RefusedRows]) -> pa.Table | None:
        rows = _table([batch for read in self.reads for batch in read.batches()], self._plan)
        if not self._sql or self._columns.awaits_sample:
            return rows
        zone = self._reader.source.zone
        transformed = self._sql.transformed(
            self._columns, self._plan.row_schema, self._table_schema, rows, zone
        )
        if isinstance(transformed, list):
            refusals.extend(transformed)
            return None
        return transformed


class Previewer:
    """With `on_rows`, the rows go there file by file, and neither they nor the rejects are kept."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        paths: Sequence[str],
        on_rows: Callable[[pa.Table], object] | None,
    ) -> None:
        self._settings = settings
        self._source = source
        self._reporter = Reporter(settings.source.new_fields, Events())
        self._rows: list[pa.Table] = []
        self._rejects = [RejectRows(REJECTS_SCHEMA, "", 0).of_messages([])]
        self._keeps = on_rows is None
        self._on_rows = on_rows or self._rows.append
        self._files = (
            [file for path in paths for file in self._named(path)] if paths else self._listed()
        )
        if not self._files:
            log.info("%s has no file to load.", source.selection.source)

    def preview(self, engine: Engine | None, limit: int | None, as_records: bool) -> Preview:
        """`engine` is needed for the config's SQL, and for `schema = table`."""
        with tempfile.TemporaryDirectory(prefix="icefeed-") as folder:
            reader = _SpoolingReader(self._source, Path(folder), keeps_rejects=self._keeps)
            if records := self._records_schema(engine, reader):
                transform = self._settings.transform
                if as_records or not (transform.has_sql or transform.python):
                    self._show_records(reader, records, limit)
                else:
                    self._show_transformed(engine, reader, records, limit)
        result, is_unreadable = (
            self._reporter.result,
            not records and any(f.size for f in self._files),
        )
        rows = pa.concat_tables(self._rows or [pa.table({})], promote_options="permissive")
        rejects = pa.Table.from_batches(self._rejects).select(_REJECT_COLUMNS)
        return Preview(rows, rejects, result.files, is_unreadable or result.set_aside)

    def _show_records(self, reader: _SpoolingReader, records: Struct, limit: int | None) -> None:
        plan = _plan_for_records(self._settings, self._source, records)
        self._on_rows(_shown(_table([], plan)))
        for file in self._files:
            self._report(read := reader.read(Piece(file), plan, limit=limit))
            for batch in read.batches():
                self._on_rows(_shown(_table([batch], plan)))
                limit = None if limit is None else limit - batch.num_rows
            if limit == 0:
                return

    def _show_transformed(
        self, engine: Engine | None, reader: _SpoolingReader, records: Struct, limit: int | None
    ) -> None:
        settings, source = self._settings, self._source
        table = engine.catalog.find(settings.destination.table) if engine else None
        columns = (
            columns_for(settings, engine, table)
            if engine
            else Columns(settings, "the table", None, None)
        )
        stored = columns.schema_of(table) if table else None
        sql = engine.sql if engine and settings.transform.has_sql else None
        if columns.awaits_sample:
            plan = source.plan(*columns.reading(columns.planned(stored, records), records))
            columns.learn(
                [computed_columns(self._map, source, plan, list(map(Piece, self._files)))]
            )
        for files in self._groups(one_by_one=limit is not None or not sql):
            loop = _TransformLoop(columns, sql, reader, files, stored, records)
            rows = loop.run()
            for read in loop.reads:
                self._report(read)
            self._on_rows(rows := _shown(rows)[:limit])
            if (limit := None if limit is None else limit - rows.num_rows) == 0:
                return

    def _groups(self, one_by_one: bool) -> Iterator[list[SourceFile]]:
        group: list[SourceFile] = []
        size = 0
        for file in self._files:
            group.append(file)
            if one_by_one or (size := size + file.size) >= _MOST_BYTES_FOR_SQL:
                yield group
                group, size = [], 0
        yield from filter(None, [group])

    def _map(self, function: Callable[[Piece], Any], pieces: Sequence[Piece]) -> list[Any]:
        try:
            return [read_apart(self._source.options.format, partial(function, p)) for p in pieces]
        except BrokenFile as death:
            raise WorkerDied from death

    def _report(self, read: _Read) -> None:
        result = read.result
        self._reporter.files([result])
        if result.outcome == Outcome.LOADED:
            self._rejects += read.rejects
            for reject in read.first_rejects:
                log.warning("%s, %s.", result.file.url, reject)
        if (more := result.rows_rejected - len(read.first_rejects)) > 0:
            log.warning("%s has %s.", result.file.url, counted(more, "more rejected row"))

    def _listed(self) -> list[SourceFile]:
        source = self._source
        source.selection.places.add_written(self._settings.destination.warehouse)
        source.check_not_a_table()
        files = list(source.selection.files(source.store, with_hidden_names=True))
        left_out = source.left_out(files)
        skipped = [FileResult(file, Outcome.SKIPPED, why) for file, why in left_out.items()]
        self._reporter.files(skipped)
        for result in (result for result in skipped if not is_set_aside(result)):
            log.info("%s is left out: %s.", result.file.url, SKIPS[result.reason or ""])
        data = (file for file in files if file not in left_out)
        return sorted(data, key=lambda file: (file.modified_micros, file.url))

    def _named(self, path: str) -> list[SourceFile]:
        """Taken as written, never as a glob: the shell has expanded those."""
        url = canonical(path)
        files = self._source.stores(url).list(url, lambda _folder: True)
        if found := sorted(files, key=lambda file: file.url):
            return found
        raise IcefeedError(f"There is no file at {url}. Check the name.")

    def _records_schema(self, engine: Engine | None, reader: _SpoolingReader) -> Struct | None:
        """As `new_fields` leaves it; None if there is no record to infer it from."""
        settings, declared = self._settings, self._settings.source.declared
        if declared == "table":
            table = inspect_tables(settings, engine).schema
        else:
            table = declared if isinstance(declared, Struct) else self._source.infer(self._files)
        if table is None:
            return None
        table = as_configured(settings, "the table", table)
        if settings.source.new_fields != "add":
            return table
        return _NewFieldsLoop(settings, reader, self._files[:_MOST_FILES_THAT_ADD], table).run()


def _plan_for_records(settings: Settings, source: Source, table: Struct) -> ReadPlan:
    """Returns the plan that reads records as they are before any transform.

    A change's operation is shown as the first column, though a table does not store it.
    """
    schema, unstored = fields_to_load(settings, "the table", table)
    operation = tuple(field for field in unstored if field.name == CHANGE_OP.name)
    unstored = tuple(field for field in unstored if field not in operation)
    fields = schema.fields
    if settings.source.changes:  # A delete may have null in a required field.
        fields = tuple(
            replace(f, required=False, demanded=f.demanded or f.required) for f in fields
        )
    return source.plan(Struct(operation + fields), unstored)


def _table(batches: list[pa.RecordBatch], plan: ReadPlan) -> pa.Table:
    schema = pa.schema(plain_arrow(plan.row_schema)).append(pa.field(POSITION, pa.int64()))
    return pa.Table.from_batches((batch.cast(schema) for batch in batches), schema)


def _shown(rows: pa.Table) -> pa.Table:
    """Only a load fills the stamps."""
    hidden = {POSITION, *(stamp.name for stamp in STAMPS)}
    return rows.drop_columns([name for name in rows.column_names if name in hidden])


def read_to_spool(
    piece: Piece,
    plan: ReadPlan,
    store: Store,
    refused: Sequence[RefusedRows],
    limit: int | None,
    spool: Path,
    keeps_rejects: bool,
) -> _Read:
    first: list[str] = []
    rejects = []
    receipt, parts = read_piece(piece, partial(store.open, piece.file), Reader(plan), plan, refused)
    schema = arrow_schema(plan.row_schema).append(pa.field(POSITION, pa.int64()))
    with pa.OSFile(str(spool), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for part in parts:
            rows = part.rows.append_column(POSITION, pa.array(part.positions, pa.int64()))[:limit]
            writer.write(rows)
            limit = None if limit is None else limit - rows.num_rows
            shown = part.rejects[: _MOST_REJECTS_LOGGED - len(first)]
            first += (plan.policy.told(described(one, part.member)) for one in shown)
            if keeps_rejects:
                rejects.append(RejectRows(REJECTS_SCHEMA, "", 0).of(piece, part, plan.policy))
    return _Read(combine([receipt], plan), first, rejects, spool)
