"""Reads Debezium's events: in their envelope, with or without a schema, or flattened."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes import connect
from icefeed.formats.changes.bulk import OPS, ParsedEvents
from icefeed.formats.changes.deletes import DeleteBlanker
from icefeed.formats.changes.handovers import event_mark, event_marks, move_marks
from icefeed.formats.changes.key_changes import KeyColumns
from icefeed.formats.changes.orders import (
    EVERY_KEY,
    FINER_PLACE,
    INCOMPLETE,
    PLACE,
    EventOrders,
    Provenance,
    time_in_millis,
)
from icefeed.formats.changes.placeholders import is_placeholder, placeholder_for
from icefeed.formats.changes.tables import SingleTableCheck
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, TYPED_FORMATS, Chunk, Findings, FormatOptions
from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.infer import merged_struct
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER
from icefeed.schema.types import Field, Struct, fold_name
from icefeed.storage.files import SourceFile

_ADDED_BY_FLATTENING = re.compile(
    "__(op|deleted|ts_[mun]s|(source|transaction)_\\w+|table|db|schema|name|connector|version"
    f"|snapshot|sequence|txId|xmin|gtid|server_id|{'|'.join(PLACE)})"
)
_SENT_TIMES = ("ts_ms", "ts_us", "ts_ns")
# Flattening may add these too, after `__`. They stay in the row, but count as its source too.
_STORED_AND_READ = ("collection", *FINER_PLACE)
_KAFKA_RECORD_KEYS = {"key", "value", "topic", "partition", "offset", "timestamp", "headers"}
_NO_EVENT = (
    "it has neither Debezium's `op` nor the `__op` or `__deleted` of a flattened event; without "
    "them, use destination.mode = upsert in place of source.changes"
)
_REWRITE = "delete.tombstone.handling.mode = rewrite"
_LOST_DELETE = (
    "it is a delete that the flattening has made a tombstone, which tells too little to apply it; "
    f"delete the row yourself, and set the connector's {_REWRITE}"
)
_LONE_TOMBSTONE = (
    "it is a tombstone, and no event beside it shows whether its delete was sent too; if events "
    f"are flattened, set the connector's {_REWRITE}, and otherwise tombstones.on.delete = false"
)


class Tombstone(BadRow):
    """A record without a value. The events around it tell whether it stands for a delete."""

    def __init__(self) -> None:
        super().__init__(None, _LONE_TOMBSTONE, RejectCode.AMBIGUOUS)


class Truncation(Exception):
    """An event that removes every row which is older than its order."""

    def __init__(self, order: str) -> None:
        self.order = order


class _Event(NamedTuple):
    """The parts of an event, whether it came in its envelope or flattened."""

    op: str
    """Debezium's letter: one of `OPS`, `t` for a truncation, or `m` for a message."""
    row: Any
    provenance: Provenance
    before: Any = None
    """The row as it was, if the event is an update and has it."""


def is_event(names: set[str]) -> bool:
    """Whether a record with these names at its top is one of Debezium's."""
    is_wrapped = names == {"schema", "payload"}
    return is_wrapped or {"op", "after", "source"} <= names or bool({"__op", "__deleted"} & names)


class DebeziumDecoder:
    """The `ChangeDecoder` for one file of Debezium's events."""

    def __init__(
        self,
        file: SourceFile,
        schema: Struct | None,
        findings: Findings,
        options: FormatOptions,
    ) -> None:
        deletes = options.deletes
        self._schema = schema or Struct(())
        self._findings = findings
        self._deletes = deletes
        self._blanker = DeleteBlanker(deletes, schema)
        self._key_columns = KeyColumns(deletes, schema)
        self._is_json = options.format == "json"
        self._is_typed = options.format in TYPED_FORMATS  # These tell text from numbers and bytes.
        self._orders = EventOrders(file, findings.member)
        self._table_check = SingleTableCheck()
        self._fields: dict[str, Field | None] = {}
        self._columns: Struct | None = None
        self._last_schema: Any = None
        self._last_kinds: connect.Kinds = {}
        # The kinds in an Avro schema. Rejects do not keep that schema, so the ledger keeps these.
        self._file_kinds: connect.Kinds = {}
        # Whether the connector sends deletes as events. None until an event has shown it.
        self._sends_deletes: bool | None = None

    def update_columns(self) -> None:
        findings = self._findings
        if not self._file_kinds:
            self._file_kinds = self._detected("kinds") or {}
        if findings.columns is None or findings.columns is self._columns:
            return
        if findings.avro_schema:
            self._file_kinds = connect.kinds_in_avro(findings.avro_schema)
            findings.detect(kinds=self._file_kinds)
        fields = []
        for field in _row_columns(findings.columns).fields:
            type_ = connect.column_type(self._file_kinds.get(field.name), field.type)
            fields.append(replace(field, type=type_, required=False))
        self._columns = Struct(tuple(fields))
        findings.columns = self._columns
        if findings.stated_schema:
            findings.stated_schema = self._columns

    def whole_chunk(self, chunk: Chunk) -> Chunk | None:
        """Gives their orders to the events that `EventParser` has read. Others go one by one."""
        if chunk.batch is None or not self._is_json:
            return None
        events = ParsedEvents(*chunk.batch.columns)
        first = chunk.values(0)
        kinds = self._adopt_schema(first["schema"])
        _, first_row, provenance, _ = self._parse_event(first["payload"])
        rows = pa.RecordBatch.from_struct_array(events.row)
        keys = _as_tuples(events.key)
        are_deletes = pc.equal(rows[CHANGE_OP.name], "D").to_numpy(zero_copy_only=False).tolist()
        self._table_check.check_all(
            provenance.source, first_row, zip(keys, are_deletes, strict=True)
        )
        lines = pa.array(map(chunk.line, range(chunk.length)), pa.int64())
        is_snapshot = pc.equal(events.op, "r")
        orders = self._orders.next_orders(events.source, events.sent, is_snapshot, keys, lines)
        endings = pc.if_else(events.has_placeholder, INCOMPLETE, "")
        orders = pc.binary_join_element_wise(
            orders, event_marks(events.op, events.source), endings, ""
        )

        def values(position: int) -> dict[str, Any]:
            op, row, _, _ = _parse_envelope(chunk.values(position)["payload"])
            decoded, _ = self._decoded_row(self._blanker.row(row) if op == "d" else row, kinds)
            return decoded | {CHANGE_OP.name: OPS[op], CHANGE_ORDER.name: orders[position].as_py()}

        return replace(chunk, batch=rows.append_column(CHANGE_ORDER.name, orders), values=values)

    def rows(self, record: dict[str, Any], line: int) -> list[dict[str, Any]]:
        is_in_kafka = "value" in record and record.keys() <= _KAFKA_RECORD_KEYS
        kafka = record if is_in_kafka else {}
        payload: Any = record["value"] if is_in_kafka else record
        kinds = self._file_kinds
        if _has_schema(payload):
            kinds = self._adopt_schema(payload["schema"])
            payload = payload["payload"]
        if payload is None:
            return [self._delete_for_tombstone(kafka.get("key"), line)]
        if not isinstance(payload, dict):
            raise BadRow(None, _NO_EVENT, RejectCode.BAD_VALUE)
        op, row, provenance, before = self._parse_event(payload)
        if op == "m":
            return []
        if op == "t":
            self._table_check.check(provenance.source, {}, key=(), is_delete=True)
            raise Truncation(self._orders.next_order(provenance, EVERY_KEY, line, kafka))
        if op == "d" and row is None and kafka.get("key"):
            row, kinds = _key_row(kafka["key"])
        if op not in OPS or not isinstance(row, dict):
            raise BadRow(None, _no_row_reason(op, row), RejectCode.BAD_VALUE)
        old_row = self._key_columns.implied_delete(before, row)
        if old_row is None:
            mark = event_mark(op, provenance.source)
            return [self._change(_Event(op, row, provenance), mark, kinds, line, kafka)]
        row = _filled(row, before)
        leaving, taking = move_marks(provenance.source, before, row)
        return [
            self._change(_Event("d", old_row, provenance), leaving, kinds, line, kafka),
            self._change(_Event(op, row, provenance), taking, kinds, line, kafka),
        ]

    def truncation_fault(self) -> BadRow | None:
        if self._table_check.has_shards:
            self._findings.detect(has_shards=True)  # `retry` sees the truncation alone.
        if self._deletes and self._deletes.are_soft:
            why = "destination.soft_delete keeps every row; flag the older rows yourself"
        elif self._deletes and fold_name(self._deletes.order_by or "") != CHANGE_ORDER.name:
            why = (
                "it has no value of destination.order_by to tell which rows are older; "
                "delete them yourself"
            )
        elif self._detected("has_shards") or (self._deletes and self._deletes.has_shards):
            why = "it is of only one of the feed's partitions or shards; delete its rows yourself"
        elif self._deletes and self._deletes.may_have_shards:
            why = (
                "an earlier release has loaded rows that may be of other partitions or shards; "
                "run `icefeed rebuild`, which finds that out, or delete the older rows yourself"
            )
        else:
            return None
        return BadRow(None, f"it truncates the table, but {why}", RejectCode.BAD_VALUE)

    def tombstone_fault(self) -> BadRow | None:
        """Returns why the tombstones so far cannot be passed over, if they cannot."""
        if self._sends_deletes is None:
            return Tombstone()
        return None if self._sends_deletes else BadRow(None, _LOST_DELETE, RejectCode.AMBIGUOUS)

    def finish(self) -> None:
        self._findings.source_tables |= self._table_check.names
        if self._sends_deletes is False:
            detail = f"the events lack `__deleted`; set the connector's {_REWRITE}"
            self._findings.note(NoteKind.DELETES, detail)

    def _detected(self, key: str) -> Any:
        """Returns what this reading of the file has recorded, or the one that rejected a record."""
        return self._findings.detected.get(self._findings.member or "", {}).get(key)

    def _change(
        self, event: _Event, mark: str, kinds: connect.Kinds, line: int, kafka: dict[str, Any]
    ) -> dict[str, Any]:
        """Returns the row of an insert, an update or a delete, whose order ends with `mark`."""
        op, row, provenance, _ = event
        is_delete = op == "d"
        values, is_complete = self._decoded_row(self._blanker.row(row) if is_delete else row, kinds)
        key = tuple([str(row[name]) for name in self._key_columns.among(row)])
        self._table_check.check(provenance.source, row, key, is_delete=is_delete)
        order = self._orders.next_order(provenance, key, line, kafka) + mark
        values[CHANGE_OP.name] = OPS[op]
        values[CHANGE_ORDER.name] = order if is_complete or is_delete else order + INCOMPLETE
        return values

    def _parse_event(self, payload: dict[str, Any]) -> _Event:
        """Takes an event apart, and learns from it whether the connector sends deletes."""
        is_flattened = "__op" in payload or "__deleted" in payload
        event = _parse_flattened(payload) if is_flattened else _parse_envelope(payload)
        # Only `rewrite` keeps a flattened delete, and it adds `__deleted` to every event.
        sends_deletes = not is_flattened or "__deleted" in payload or event.op == "d"
        self._sends_deletes = self._sends_deletes or sends_deletes
        return event

    def _delete_for_tombstone(self, key: Any, line: int) -> dict[str, Any]:
        """Returns the delete that a tombstone stands for, if it has a key and follows an event."""
        order = self._orders.order_after_all(line)
        row, kinds = _key_row(key)
        if self._sends_deletes or not (order and isinstance(row, dict) and row):
            raise Tombstone
        values, _ = self._decoded_row(row, kinds)
        return values | {CHANGE_OP.name: "D", CHANGE_ORDER.name: order}

    def _decoded_row(
        self, row: dict[str, Any], kinds: connect.Kinds
    ) -> tuple[dict[str, Any], bool]:
        """Returns the row as its fields take it, and whether it is free of placeholders."""
        values = {}
        is_complete = True
        unstated = connect.UNSTATED_IN_TYPED_FILE if self._is_typed else connect.UNSTATED
        for name, value in row.items():
            field = self._fields[name] if name in self._fields else self._look_up_field(name)
            if is_placeholder(value):
                values[name] = placeholder_for(field, value)
                is_complete = False
            else:
                values[name] = connect.decoded(value, kinds.get(name, unstated), field, name)
        return values, is_complete

    def _look_up_field(self, name: str) -> Field | None:
        """Finds a column's field, and remembers it."""
        field = self._schema.field_for(name) if self._schema.reads(name) else None
        if field or len(self._fields) < MOST_COLUMNS:
            self._fields[name] = field
        return field

    def _adopt_schema(self, schema: Any) -> connect.Kinds:
        """Adds the columns of an event's schema to the file's, and returns their kinds.

        Every event repeats its schema, so it is only parsed when it changes.
        """
        if schema != self._last_schema:
            columns, self._last_kinds = connect.parse_json_schema(schema)
            self._last_schema = schema
            columns = _without_added_columns(columns)
            if columns.fields:
                self._columns = merged_struct(self._findings.stated_schema or Struct(()), columns)
                self._findings.columns = self._columns
                self._findings.stated_schema = self._columns
        return self._last_kinds if schema else {}


def _as_tuples(struct: pa.StructArray) -> list[tuple[str, ...]]:
    columns = [column.to_numpy(zero_copy_only=False) for column in struct.flatten()]
    return list(zip(*columns, strict=True)) if columns else [()] * len(struct)


def _row_columns(columns: Struct) -> Struct:
    """Returns the table's columns among a file's, which may be Kafka's record or the envelope."""
    if set(columns.by_name) <= _KAFKA_RECORD_KEYS:
        columns = _struct_in(columns, "value") or columns
    if columns.find("op"):
        columns = _struct_in(columns, "after") or columns
    return _without_added_columns(columns)


def _struct_in(columns: Struct, name: str) -> Struct | None:
    field = columns.find(name)
    return field.type if field and isinstance(field.type, Struct) else None


def _without_added_columns(columns: Struct) -> Struct:
    kept = (field for field in columns.fields if not _ADDED_BY_FLATTENING.fullmatch(field.name))
    return Struct(tuple(kept))


def _has_schema(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() == {"schema", "payload"}


def _key_row(key: Any) -> tuple[Any, connect.Kinds]:
    """Returns the columns in the key of a record of Kafka, and their kinds."""
    if _has_schema(key):
        _, kinds = connect.parse_json_schema(key["schema"])
        return key["payload"], kinds
    return key, {}


def _parse_envelope(event: dict[str, Any]) -> _Event:
    op = event.get("op")
    if not isinstance(op, str) or event.keys().isdisjoint(("after", "before", "source")):
        raise BadRow(None, _NO_EVENT, RejectCode.BAD_VALUE)
    source = event.get("source")
    if not isinstance(source, dict):
        source = {}
    transaction = event.get("transaction")
    if isinstance(transaction, dict):
        source = source | {"total_order": transaction.get("total_order")}
    row = event.get("before" if op == "d" else "after")
    provenance = Provenance(source, time_in_millis(event), is_snapshot=op == "r")
    return _Event(op, row, provenance, before=event.get("before") if op == "u" else None)


def _filled(row: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """Fills a row's placeholders from the row as it was, since a new key has no stored values."""
    known = {name: value for name, value in before.items() if value is not None}
    return {
        name: known.get(name, value) if is_placeholder(value) else value
        for name, value in row.items()
    }


def _parse_flattened(event: dict[str, Any]) -> _Event:
    row = {}
    added = {}
    for name, value in event.items():
        if name.startswith("__") and _ADDED_BY_FLATTENING.fullmatch(name):
            added[name[2:]] = value
        else:
            row[name] = value
    op = "d" if str(added.get("deleted")).lower() == "true" else str(added.get("op") or "u")
    source = {name: row[f"__{name}"] for name in _STORED_AND_READ if f"__{name}" in row}
    for name, value in added.items():
        if name not in _SENT_TIMES:
            source[name.removeprefix("source_")] = value
    is_snapshot = op == "r" or str(source.get("snapshot") or "false").lower() != "false"
    return _Event(op, row, Provenance(source, time_in_millis(added), is_snapshot))


def _no_row_reason(op: str, row: Any) -> str:
    if op in OPS and isinstance(row, str):
        return "its row is text, as MongoDB's is; have ExtractNewDocumentState flatten the events"
    if op == "d":
        return (
            "it is a delete without `before`; give the table a REPLICA IDENTITY, or have the sink "
            "write Kafka's `key` and `value`"
        )
    return f"its `op` is {quote_content(op)}, and it has no row to apply"
