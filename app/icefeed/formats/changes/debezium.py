"""Debezium's events: in their envelope, with or without a schema, or flattened.

They are ordered by the time at which the connector sent them, and then by their place in the
database's log. That place alone would drop every change after a failover has started a new log,
and the database's own times put a snapshot after changes that it lacks.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from icefeed.formats.changes import connect
from icefeed.formats.plan import Chunk, Findings
from icefeed.schema.infer import merged_struct
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER
from icefeed.schema.text import BadRow, Code, shown
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile

PLACEHOLDER = "__debezium_unavailable_value"
INCOMPLETE = " +"
"""Ends the order of an event that has the placeholder, and so of a row that has kept a value."""

_PLACEHOLDERS = (
    *(
        PLACEHOLDER,
        [PLACEHOLDER],
        {PLACEHOLDER: PLACEHOLDER},
        f'{{"{PLACEHOLDER}":"{PLACEHOLDER}"}}',
    ),
    *(_IN_BASE64 := base64.b64encode(PLACEHOLDER.encode()).decode(), [_IN_BASE64]),
    list(map(str, PLACEHOLDER.encode())),
)
_OPS = {"r": "I", "c": "I", "u": "U", "d": "D"}
_PLACE = (
    *("file", "pos", "row", "lsn", "commit_lsn", "change_lsn", "event_serial_no"),
    *("commit_scn", "scn", "ts_ms"),
)
_ADDED = re.compile(
    "__(op|deleted|ts_[mun]s|(source|transaction)_\\w+|table|db|schema|name|connector|version"
    f"|snapshot|sequence|txId|xmin|gtid|server_id|{'|'.join(_PLACE)})"
)
_OF_KAFKA = {"key", "value", "topic", "partition", "offset", "timestamp", "headers"}
_NO_EVENT = (
    "it has neither Debezium's `op` nor the `__op` or `__deleted` of a flattened event; without "
    "them, use destination.mode = upsert in place of source.changes"
)


def is_event(names: set[str]) -> bool:
    """By the names at the top of a record."""
    is_wrapped = names == {"schema", "payload"}
    return is_wrapped or {"op", "after", "source"} <= names or bool({"__op", "__deleted"} & names)


class Debezium:
    def __init__(self, file: SourceFile, schema: Struct | None, found: Findings) -> None:
        self._file = file
        self._schema = schema or Struct(())
        self._found = found
        self._columns: Struct | None = None
        self._last_schema: Any = None
        # The rejects of a typed file do not keep its schema, so its ledger entry does.
        self._kinds: connect.Kinds = {}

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
        """Each event is looked at."""

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        event: Any = record["value"] if "value" in record and record.keys() <= _OF_KAFKA else record
        kinds = self._kinds
        if isinstance(event, dict) and event.keys() == {"schema", "payload"}:
            kinds, event = self._kinds_in(event["schema"]), event["payload"]
        if event is None:
            return None
        if not isinstance(event, dict):
            raise BadRow(None, _NO_EVENT, Code.BAD_VALUE)
        op, row, time, source = _flattened(event) or _enveloped(event)
        if op == "m":
            return None
        if op not in _OPS or not isinstance(row, dict):
            what = "it truncates the table" if op == "t" else f"its `op` is {shown(op)}"
            raise BadRow(None, f"{what}, and it has no row to apply", Code.BAD_VALUE)
        place = [_sortable(source[key]) for key in _PLACE if source.get(key) is not None]
        if (time := time or source.get("ts_ms")) is None:
            time, place = self._file.modified_micros // 1000, [*place, _sortable(line)]
        values = {
            name: connect.decoded(value, kinds.get(name), self._field(name), name)
            for name, value in row.items()
        }
        order = " ".join([_sortable(time), *place])
        order += INCOMPLETE * (op != "d" and any(value in _PLACEHOLDERS for value in row.values()))
        return values | {CHANGE_OP.name: _OPS[op], CHANGE_ORDER.name: order}

    def _field(self, name: str) -> Any:
        return self._schema.field_for(name) if self._schema.reads(name) else None

    def _kinds_in(self, schema: Any) -> connect.Kinds:
        """Every event repeats it."""
        if schema != self._last_schema:
            columns, self._last_kinds = connect.of_json_schema(schema)
            self._last_schema, found = schema, self._found
            own = Struct(tuple(f for f in columns.fields if not _ADDED.fullmatch(f.name)))
            if own.fields:
                self._columns = merged_struct(found.own_schema or Struct(()), own)
                found.own_schema = found.columns = self._columns
        return self._last_kinds if schema else {}


_Event = tuple[str, Any, Any, Mapping[str, Any]]
"""Its operation, its row, when it was sent, and where it came from."""


def _enveloped(event: dict[str, Any]) -> _Event:
    if not isinstance(op := event.get("op"), str) or not {"after", "before", "source"} & {*event}:
        raise BadRow(None, _NO_EVENT, Code.BAD_VALUE)
    source = event.get("source")
    row = event.get("before" if op == "d" else "after")
    return op, row, event.get("ts_ms"), source if isinstance(source, dict) else {}


def _flattened(event: dict[str, Any]) -> _Event | None:
    if not ("__op" in event or "__deleted" in event):
        return None
    added = {name[2:]: value for name, value in event.items() if _ADDED.fullmatch(name)}
    op = "d" if str(added.get("deleted")).lower() == "true" else str(added.get("op") or "u")
    row = {name: value for name, value in event.items() if not _ADDED.fullmatch(name)}
    time = added.pop("ts_ms", None)
    return op, row, time, {name.removeprefix("source_"): value for name, value in added.items()}


def _sortable(value: object) -> str:
    """A number at its end gets a letter for its length, so that text sorts as numbers do."""
    text = str(value)
    if ":" in text:  # SQL Server's are hexadecimal, and all of one length.
        return text
    return re.sub(r"0*(\d+)$", lambda found: chr(96 + len(found[1])) + found[1], text)
