"""Debezium's events: in their envelope, with or without a schema, or flattened."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from icefeed.formats.changes import connect
from icefeed.formats.changes.deletes import Blanker
from icefeed.formats.changes.orders import (
    FINER_PLACE,
    INCOMPLETE,
    PLACE,
    Orders,
    Provenance,
    millis,
)
from icefeed.formats.changes.placeholders import is_placeholder, placeholder_for
from icefeed.formats.changes.tables import OneTable
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings
from icefeed.schema.infer import merged_struct
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER
from icefeed.schema.text import BadRow, Code, shown
from icefeed.schema.types import Field, Struct
from icefeed.storage.files import SourceFile

_OPS = {"r": "I", "c": "I", "u": "U", "d": "D"}
_ADDED = re.compile(
    "__(op|deleted|ts_[mun]s|(source|transaction)_\\w+|table|db|schema|name|connector|version"
    f"|snapshot|sequence|txId|xmin|gtid|server_id|{'|'.join(PLACE)})"
)
_SENT = ("ts_ms", "ts_us", "ts_ns")
_STORED_AND_READ = ("collection", *FINER_PLACE)
_OF_KAFKA = {"key", "value", "topic", "partition", "offset", "timestamp", "headers"}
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
        super().__init__(None, _LONE_TOMBSTONE, Code.AMBIGUOUS)


class _Event(NamedTuple):
    op: str
    row: Any
    origin: Provenance


def is_event(names: set[str]) -> bool:
    """Whether a record with these names at its top is one of Debezium's."""
    is_wrapped = names == {"schema", "payload"}
    return is_wrapped or {"op", "after", "source"} <= names or bool({"__op", "__deleted"} & names)


class Debezium:
    def __init__(
        self,
        file: SourceFile,
        schema: Struct | None,
        found: Findings,
        blanker: Blanker,
        is_typed: bool,
    ) -> None:
        """`is_typed` says that the file's format tells text from numbers and from bytes."""
        self._schema = schema or Struct(())
        self._found = found
        self._blanker = blanker
        self._is_typed = is_typed
        self._orders = Orders(file, found.member)
        self._one_table = OneTable()
        self._fields: dict[str, Field | None] = {}
        self._columns: Struct | None = None
        self._last_schema: Any = None
        # The rejects of a typed file do not keep its schema, so its ledger entry does.
        self._kinds: connect.Kinds = {}
        self._key_names: list[str] = []
        self._sends_deletes: bool | None = None

    def describe(self) -> None:
        found = self._found
        if not self._kinds:
            self._kinds = found.detected.get(found.member or "", {}).get("kinds", {})
        if found.columns is None or found.columns is self._columns:
            return
        columns = found.columns
        for step in ("value", "after"):
            is_step = columns.find("op") if step == "after" else {*columns.by_name} <= _OF_KAFKA
            if is_step and (inner := columns.find(step)) and isinstance(inner.type, Struct):
                columns = inner.type
        if found.avro_schema:
            self._kinds = connect.kinds_in_avro(found.avro_schema)
            found.detect(kinds=self._kinds)
        fields = (
            replace(f, type=connect.type_of(self._kinds.get(f.name), f.type), required=False)
            for f in columns.fields
            if not _ADDED.fullmatch(f.name)
        )
        found.columns = self._columns = Struct(tuple(fields))
        found.own_schema = found.own_schema and self._columns

    def batch(self, chunk: Chunk) -> None:
        """Returns None, since each event must be looked at."""

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        is_in_kafka = "value" in record and record.keys() <= _OF_KAFKA
        kafka = record if is_in_kafka else {}
        payload: Any = record["value"] if is_in_kafka else record
        kinds = self._kinds
        if _has_schema(payload):
            kinds = self._kinds_in(payload["schema"])
            payload = payload["payload"]
        if payload is None:
            return self._of_tombstone(kafka.get("key"), line)
        if not isinstance(payload, dict):
            raise BadRow(None, _NO_EVENT, Code.BAD_VALUE)
        op, row, origin = self._event(payload)
        if op == "m":
            return None
        if op == "d" and row is None and kafka.get("key"):
            row, kinds = _key_row(kafka["key"])
        if op not in _OPS or not isinstance(row, dict):
            raise BadRow(None, _why_no_row(op, row), Code.BAD_VALUE)
        values, is_complete = self._values(self._blanker.row(row) if op == "d" else row, kinds)
        key = tuple([str(row[name]) for name in self._key_names if name in row])
        self._one_table.check(origin.source, row, key, op == "d")
        order = self._orders.of(origin, key, line, kafka)
        values[CHANGE_OP.name] = _OPS[op]
        values[CHANGE_ORDER.name] = order if is_complete or op == "d" else order + INCOMPLETE
        return values

    def tombstone_fault(self) -> BadRow | None:
        """Returns why the tombstones so far cannot be passed over, if they cannot."""
        if self._sends_deletes is None:
            return Tombstone()
        return None if self._sends_deletes else BadRow(None, _LOST_DELETE, Code.AMBIGUOUS)

    def finish(self) -> None:
        if self._sends_deletes is False:
            detail = f"the events lack `__deleted`; set the connector's {_REWRITE}"
            self._found.note(NoteKind.DELETES, detail)

    def _event(self, payload: dict[str, Any]) -> _Event:
        is_flattened = "__op" in payload or "__deleted" in payload
        event = _flattened(payload) if is_flattened else _enveloped(payload)
        # Only `rewrite` keeps a flattened delete, and it adds `__deleted` to every event.
        sends_deletes = not is_flattened or "__deleted" in payload or event.op == "d"
        self._sends_deletes = self._sends_deletes or sends_deletes
        return event

    def _of_tombstone(self, key: Any, line: int) -> dict[str, Any]:
        """Returns the delete that a tombstone stands for, if it has a key and follows an event."""
        order = self._orders.after_all(line)
        row, kinds = _key_row(key)
        if self._sends_deletes or not (order and isinstance(row, dict) and row):
            raise Tombstone
        return self._values(row, kinds)[0] | {CHANGE_OP.name: "D", CHANGE_ORDER.name: order}

    def _values(self, row: dict[str, Any], kinds: connect.Kinds) -> tuple[dict[str, Any], bool]:
        """Returns the row as its fields take it, and whether it is without a placeholder."""
        values = {}
        is_complete = True
        unstated = connect.TYPED if self._is_typed else connect.UNSTATED
        for name, value in row.items():
            field = self._fields[name] if name in self._fields else self._field(name)
            if is_placeholder(value):
                values[name] = placeholder_for(field, value)
                is_complete = False
            else:
                values[name] = connect.decoded(value, kinds.get(name, unstated), field, name)
        return values, is_complete

    def _field(self, name: str) -> Field | None:
        field = self._schema.field_for(name) if self._schema.reads(name) else None
        if field:
            self._fields[name] = field
            if field.demanded:
                self._key_names.append(name)
        elif len(self._fields) < MOST_COLUMNS:
            self._fields[name] = None
        return field

    def _kinds_in(self, schema: Any) -> connect.Kinds:
        """Returns the kinds that an event's schema states. Every event repeats that schema."""
        if schema != self._last_schema:
            columns, self._last_kinds = connect.of_json_schema(schema)
            self._last_schema = schema
            found = self._found
            own = Struct(tuple(f for f in columns.fields if not _ADDED.fullmatch(f.name)))
            if own.fields:
                self._columns = merged_struct(found.own_schema or Struct(()), own)
                found.own_schema = found.columns = self._columns
        return self._last_kinds if schema else {}


def _has_schema(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() == {"schema", "payload"}


def _key_row(key: Any) -> tuple[Any, connect.Kinds]:
    """Returns the columns in the key of a record of Kafka, and their kinds."""
    if _has_schema(key):
        return key["payload"], connect.of_json_schema(key["schema"])[1]
    return key, {}


def _enveloped(event: dict[str, Any]) -> _Event:
    if not isinstance(op := event.get("op"), str) or not {"after", "before", "source"} & {*event}:
        raise BadRow(None, _NO_EVENT, Code.BAD_VALUE)
    source = event.get("source")
    source = source if isinstance(source, dict) else {}
    if isinstance(transaction := event.get("transaction"), dict):
        source = source | {"total_order": transaction.get("total_order")}
    row = event.get("before" if op == "d" else "after")
    return _Event(op, row, Provenance(source, millis(event), op == "r"))


def _flattened(event: dict[str, Any]) -> _Event:
    row = {}
    added = {}
    for name, value in event.items():
        if name.startswith("__") and _ADDED.fullmatch(name):
            added[name[2:]] = value
        else:
            row[name] = value
    op = "d" if str(added.get("deleted")).lower() == "true" else str(added.get("op") or "u")
    source = {name: row[f"__{name}"] for name in _STORED_AND_READ if f"__{name}" in row}
    source |= {name.removeprefix("source_"): v for name, v in added.items() if name not in _SENT}
    is_snapshot = op == "r" or str(source.get("snapshot") or "false").lower() != "false"
    return _Event(op, row, Provenance(source, millis(added), is_snapshot))


def _why_no_row(op: str, row: Any) -> str:
    if op == "t":
        return "it truncates the table, and it has no row to apply"
    if op in _OPS and isinstance(row, str):
        return "its row is text, as MongoDB's is; have ExtractNewDocumentState flatten the events"
    if op == "d":
        return (
            "it is a delete without `before`; give the table a REPLICA IDENTITY, or have the sink "
            "write Kafka's `key` and `value`"
        )
    return f"its `op` is {shown(op)}, and it has no row to apply"
