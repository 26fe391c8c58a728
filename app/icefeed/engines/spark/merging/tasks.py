"""What the executors' Python workers do in a merge.

A task gets its keys' rows as a stream of lines. Each line has the HASH of its key, by which the
stream is sorted, and fills one other column: a struct with a record, a stored row, and so on.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from icefeed.merge.apply import keys_to_remember, merge
from icefeed.merge.arrays import Flags, key_ids
from icefeed.merge.change import Change, KeyRows, Question, UpdateWhen
from icefeed.merge.remembered import RememberedRows
from icefeed.merge.rules import MergeRules
from icefeed.schema.types import BIGINT, BOOLEAN, STRING, Field, Struct, plain_arrow
from icefeed.tables.merge_counts import MergeCounts
from icefeed.worker.positions import IS_DELETE, POSITION, RefusedRows

# The columns of the lines that go in.
HASH = "key_hash"
RECORD = "record"
STORED = "stored"
REMEMBERED = "remembered"
KEPT_KEY = "kept_key"
HELD_BACK = "held_back"

# The columns of icefeed's own in what comes out.
ACTION = "_icefeed_action"
REPORT = "_icefeed_report"
OLD = "_icefeed_old"
NEW = "_icefeed_new"
IS_FOLDED = "_icefeed_is_folded"

# Iceberg's columns that say where a stored row is.
FILE_URL = Field("_file", STRING)
ROW_NUMBER = Field("_pos", BIGINT)

_CHUNK_BYTES = 32 * 2**20

Batches = Iterator[pa.RecordBatch]


class Report(NamedTuple):
    """What the driver learns of the merge of one chunk."""

    size_bytes: int
    counts: MergeCounts
    refusals: Sequence[RefusedRows]


@dataclass(frozen=True)
class MergeTask:
    """Merges a stream of lines, a chunk of whole keys at a time."""

    rules: MergeRules
    record_columns: Struct
    """The columns of a record, besides POSITION and IS_DELETE."""
    remembered: RememberedRows | None
    update_when: UpdateWhen | None
    """The condition, if it is simple. Any other is Spark's, whose answers come as HELD_BACK."""
    reads_places: bool = False
    """Whether each stored row comes with its FILE_URL and ROW_NUMBER."""

    @property
    def asks_spark(self) -> bool:
        """Whether Spark must evaluate `update_when`."""
        return self.rules.has_update_when and self.update_when is None

    @property
    def key_columns(self) -> Struct:
        return Struct(tuple(self.rules.table.by_name[name] for name in self.rules.keys))

    def columns_of(self, kind: str) -> Struct:
        """Returns the members of the struct in which the lines hold this kind of row."""
        position = Field(POSITION, BIGINT)
        if kind == RECORD:
            return Struct((*self.record_columns.fields, position, Field(IS_DELETE, BOOLEAN)))
        if kind == STORED:
            places = (FILE_URL, ROW_NUMBER) if self.reads_places else ()
            return Struct((*self.rules.stored_columns.fields, *places))
        if kind == REMEMBERED:
            assert self.remembered
            return self.remembered.columns_to_read
        if kind == HELD_BACK:
            return Struct((*self.key_columns.fields, position, Field(IS_FOLDED, BOOLEAN)))
        return self.key_columns

    @property
    def change_schema(self) -> pa.Schema:
        """The schema of a change's lines.

        By its ACTION, a line has a row to `write`, the identity of one to `delete`, or a `report`.
        """
        own = [pa.field(ACTION, pa.string()), pa.field(REPORT, pa.binary())]
        return pa.schema([*self.rules.row_schema, *own])

    @property
    def question_schema(self) -> pa.Schema:
        return pa.schema(
            {
                POSITION: pa.int64(),
                IS_FOLDED: pa.bool_(),
                OLD: plain_arrow(self.rules.stored_columns),
                NEW: plain_arrow(self.record_columns),
            }
        )

    def merge_chunk(self, chunk: pa.Table) -> tuple[pa.Table, Change]:
        """Returns the chunk's stored rows, and the change that its records make to them."""
        given = self._key_rows(chunk)
        update_when = self.update_when
        if self.asks_spark:
            update_when = partial(_look_up, self._rows(chunk, HELD_BACK), self.rules.keys)
        return given.stored, merge(self.rules, given, update_when)

    def change_with_reports(self, lines: Batches) -> Batches:
        """Yields the change, and a pickled Report for each chunk."""
        for chunk in chunks(lines):
            stored, change = self.merge_chunk(chunk)
            output = self._lines_of(change, stored)
            yield from output.to_batches()
            report = pickle.dumps(Report(output.nbytes, MergeCounts.of(change), change.refusals))
            yield from self._change_lines("report", pa.table({REPORT: [report]})).to_batches()

    def change_or_error(self, lines: Batches) -> Batches:
        """Yields the change to a MERGE that commits it at once, and so must fail on a refusal."""
        for chunk in chunks(lines):
            stored, change = self.merge_chunk(chunk)
            if change.refusals:
                raise RuntimeError("the table has changed, so that some records must be rejected")
            yield from self._lines_of(change, stored).to_batches()

    def questions(self, lines: Batches) -> Batches:
        """Yields each pair of a stored row and its update on which `update_when` must decide."""
        asked: list[Question] = []

        def collect(question: Question) -> Flags:
            asked.append(question)
            return np.ones(len(question.positions), bool)

        for chunk in chunks(lines):
            merge(self.rules, self._key_rows(chunk), collect)
            for question in asked:
                if len(question.positions):
                    yield from self._question_lines(question).to_batches()
            asked.clear()

    def _key_rows(self, chunk: pa.Table) -> KeyRows:
        if self.remembered and REMEMBERED in chunk.column_names:
            remembered = self.remembered.to_keys(self.rules, self._rows(chunk, REMEMBERED))
        else:
            remembered = self.rules.remembered_schema.empty_table()
        return KeyRows(
            self._rows(chunk, RECORD),
            self._rows(chunk, STORED),
            remembered,
            self._rows(chunk, KEPT_KEY),
        )

    def _rows(self, chunk: pa.Table, kind: str) -> pa.Table:
        """Returns the chunk's rows of one kind, in the plain types.

        Spark hands times over in the session's zone, and may use Arrow's large types.
        """
        schema = pa.schema(plain_arrow(self.columns_of(kind)))
        if kind not in chunk.column_names:
            return schema.empty_table()
        structs = chunk[kind].drop_null().combine_chunks()
        return pa.table(structs.flatten(), schema.names).cast(schema)

    def _lines_of(self, change: Change, stored: pa.Table) -> pa.Table:
        """Returns the change of these stored rows in the `change_schema`."""
        deleted = stored.select(list(self.rules.identity)).take(change.deleted)
        # MERGE deletes all the rows of one identity, and fails if it is told twice.
        (ids,), _ = key_ids([deleted], self.rules.identity)
        deleted = deleted.take(np.unique(ids, return_index=True)[1])
        lines = [self._change_lines("write", change.rows), self._change_lines("delete", deleted)]
        return pa.concat_tables(lines)

    def _change_lines(self, action: str, lines: pa.Table) -> pa.Table:
        """Returns the lines in the `change_schema`, with null in the columns that they lack."""
        schema = self.change_schema
        lines = lines.append_column(ACTION, pa.repeat(action, len(lines)))
        arrays = [
            lines[field.name]
            if field.name in lines.column_names
            else pa.nulls(len(lines), field.type)
            for field in schema
        ]
        return pa.table(arrays, schema=schema)

    def _question_lines(self, question: Question) -> pa.Table:
        columns = [
            question.positions,
            pa.repeat(question.is_folded, len(question.positions)),
            question.old.select(list(self.rules.stored_columns.by_name)).to_struct_array(),
            question.new.to_struct_array(),
        ]
        return pa.table(columns, schema=self.question_schema)


def rows_to_remember(
    rules: MergeRules, remembered: RememberedRows, schema: pa.Schema, records: Batches
) -> Batches:
    """Yields the rows of `<table>_deletes` for these records, whose plain schema is given."""
    for batch in records:
        keys = keys_to_remember(rules, pa.table(batch).cast(schema))
        if len(keys):
            yield from remembered.from_keys(keys).to_batches()


def chunks(lines: Batches, size_bytes: int = _CHUNK_BYTES) -> Iterator[pa.Table]:
    """Cuts the stream into tables of about this size, and never between two lines of one hash."""
    held: list[pa.RecordBatch] = []
    held_bytes = 0
    for batch in lines:
        if held_bytes >= size_bytes:
            last_hash = held[-1][HASH][-1].as_py()
            cut = int(np.searchsorted(batch[HASH].to_numpy(), last_hash, side="right"))
            if cut < len(batch):
                yield pa.Table.from_batches([*held, batch.slice(0, cut)])
                held = []
                held_bytes = 0
                batch = batch.slice(cut)
        if len(batch):
            held.append(batch)
            held_bytes += batch.nbytes
    if held:
        yield pa.Table.from_batches(held)


def _look_up(held_back: pa.Table, keys: Sequence[str], question: Question) -> Flags:
    """Answers by the updates for which Spark has found `update_when` not to be true.

    A position alone does not name an update, since a query may make several rows of one record.
    """
    asked = question.old.select(list(keys))
    asked = asked.append_column(POSITION, pa.array(question.positions))
    asked = asked.append_column(IS_FOLDED, pa.repeat(question.is_folded, len(asked)))
    (asked_ids, held_back_ids), _ = key_ids([asked, held_back], asked.column_names)
    return ~np.isin(asked_ids, held_back_ids)
