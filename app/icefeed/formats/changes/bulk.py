"""Parses many of Debezium's JSON events at once, if each is in its envelope and has its schema.

The schema is most of an event's text, and the same on every line. So it is read once and cut off,
and Arrow reads the payloads with the types that it states. Like every fast parser, this gives
exactly the careful path's answer, or none: a run of lines with anything unusual, such as a
truncation or a changed key, is left to `DebeziumDecoder.rows`.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes import connect
from icefeed.formats.changes.bulk_values import InDoubt, decoded_column, field_as_sent
from icefeed.formats.changes.deletes import DeleteBlanker
from icefeed.formats.changes.handovers import TRANSACTION
from icefeed.formats.changes.key_changes import KeyColumns
from icefeed.formats.changes.orders import FINER_PLACE, PLACE
from icefeed.formats.changes.tables import NAME_PARTS
from icefeed.formats.json.fast import FastParser
from icefeed.formats.json.lines import parse_record
from icefeed.formats.plan import Deletes
from icefeed.schema.causes import BadRow
from icefeed.schema.own_columns import CHANGE_COLUMN_NAMES, CHANGE_OP
from icefeed.schema.types import Field, Struct

OPS = {"r": "I", "c": "I", "u": "U", "d": "D"}
"""The operation for each of Debezium's letters that has a row."""

_HEAD = re.compile(rb'(?:null\r?\n)*(\{"schema":.*?"payload":)')
_SHORT_HEAD = b'{"payload":'
_ENVELOPE = {"before", "after", "source", "op", "ts_ms"}
_OPTIONAL_IN_ENVELOPE = {"transaction", "ts_us", "ts_ns"}


class ParsedEvents(NamedTuple):
    """Events of one table, as the columns of the batch that `EventParser` returns."""

    row: pa.StructArray
    """The decoded values, and CHANGE_OP."""
    key: pa.StructArray
    """The key's columns, as text."""
    source: pa.StructArray
    """What `source` and `transaction` tell of the order."""
    sent: pa.Array
    op: pa.Array
    """Debezium's letter."""
    has_placeholder: pa.Array


class EventParser:
    """The fast parser for Debezium's JSON. In sampling, it is given no schema."""

    def __init__(self, schema: Struct | None, deletes: Deletes | None) -> None:
        # Arrow cannot tell a null from a missing key, which a default must.
        self.is_usable = not (schema and schema.reads_defaults)
        self._schema = schema
        self._deletes = deletes
        self._head = b""
        """The text before the payload, in the lines that were last seen."""
        self._payloads: _PayloadParser | None = None

    def parse(self, text: memoryview, line_count: int) -> pa.RecordBatch | None:
        """Returns a row of `Events` for each line but tombstones, or None if any is in doubt."""
        head = _HEAD.match(text)
        if not head:
            return None
        if head[1] != self._head:
            self._head = head[1]
            self._payloads = self._parser_for(head[1])
        if not self._payloads:
            return None
        try:
            events = self._payloads.parse(
                _without_schemas(text, self._head, line_count), line_count
            )
        except InDoubt:
            return None
        return pa.RecordBatch.from_arrays(list(events), ParsedEvents._fields)

    def _parser_for(self, head: bytes) -> "_PayloadParser | None":
        try:
            event = parse_record(head + b"null}")
            if event.keys() != {"schema", "payload"}:
                return None
            return _PayloadParser(event["schema"], self._schema, self._deletes)
        except (BadRow, InDoubt):
            return None


class _PayloadParser:
    """Parses and decodes the payloads of events that have one schema. Raises InDoubt."""

    def __init__(self, stated: Any, schema: Struct | None, deletes: Deletes | None) -> None:
        _, self._kinds = connect.parse_json_schema(stated)
        self._schema = schema
        self._blanker = DeleteBlanker(deletes, schema)
        self._key_names = KeyColumns(deletes, schema).among(self._kinds)
        if not self._kinds.keys().isdisjoint(CHANGE_COLUMN_NAMES):
            raise InDoubt
        try:
            envelope = self._envelope({member["field"]: member for member in stated["fields"]})
        except (KeyError, TypeError) as not_an_envelope:
            raise InDoubt from not_an_envelope
        self._parser = FastParser(Struct((Field("payload", envelope),)), infers_unknown=False)

    def parse(self, text: memoryview, line_count: int) -> ParsedEvents:
        batch = self._parser.parse(text, line_count) if self._parser.is_usable else None
        if batch is None:
            raise InDoubt
        event = _members(batch["payload"])
        letters = pc.index_in(event["op"], pa.array(OPS))
        sent_row = pc.if_else(pc.equal(event["op"], "d"), event["before"], event["after"])
        if letters.null_count or sent_row.null_count or not _are_counts(event["ts_ms"]):
            raise InDoubt
        ops = pa.array(OPS.values()).take(letters)
        row, has_placeholder = self._decoded(sent_row, ops)
        return ParsedEvents(
            row,
            self._keys(sent_row, event["before"]),
            _source_of_order(event),
            sent=event["ts_ms"],
            op=event["op"],
            has_placeholder=pc.and_(has_placeholder, pc.not_equal(ops, "D")),
        )

    def _envelope(self, members: dict[str, Any]) -> Struct:
        """Returns the fields that Arrow is to read in a payload."""
        if members.keys() - _OPTIONAL_IN_ENVELOPE != _ENVELOPE:
            raise InDoubt
        columns = members["after"]["fields"]
        row = Struct(tuple(field_as_sent(c, self._field(c["field"])) for c in columns))
        return Struct(
            tuple(
                Field(name, row) if name in ("before", "after") else field_as_sent(member, None)
                for name, member in members.items()
            )
        )

    def _field(self, name: str) -> Field | None:
        return self._schema.field_for(name) if self._schema and self._schema.reads(name) else None

    def _decoded(self, sent_row: pa.StructArray, ops: pa.Array) -> tuple[pa.StructArray, pa.Array]:
        """Returns the rows as their fields take them, and which of them have a placeholder."""
        sent = self._blanker.batch(pa.record_batch(_members(sent_row) | {CHANGE_OP.name: ops}))
        columns = {CHANGE_OP.name: ops}
        has_placeholder = pa.repeat(False, len(ops))
        for name, kind in self._kinds.items():
            field = self._field(name)
            if self._schema and not field and sent[name].null_count == len(ops):
                raise InDoubt  # The ledger names an unknown column only if the events have its key.
            columns[name], placeholders = decoded_column(sent[name], kind, field, name)
            if placeholders is not None:
                has_placeholder = pc.or_(has_placeholder, placeholders)
        return pa.record_batch(columns).to_struct_array(), has_placeholder

    def _keys(self, sent_row: pa.StructArray, before: pa.StructArray) -> pa.StructArray:
        """Returns the keys as text, unless one is null or differs from that in `before`."""
        new_row = _members(sent_row)
        old_row = _members(before)
        texts = {}
        for name in self._key_names:
            new = new_row[name]
            if new.type not in (pa.int64(), pa.string()) or new.null_count:
                raise InDoubt
            if pc.not_equal(old_row[name], new).true_count:
                raise InDoubt
            texts[name] = new.cast(pa.string())
        if not texts:
            return pa.repeat(pa.scalar({}, pa.struct([])), len(sent_row))
        return pa.record_batch(texts).to_struct_array()


def _without_schemas(text: memoryview, head: bytes, event_count: int) -> memoryview:
    """Returns the events without their schema. Raises InDoubt if one has another or is no UTF-8."""
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1
    offsets = pa.py_buffer(np.concatenate(([0], ends)).astype(np.int32))
    lines = pa.Array.from_buffers(pa.binary(), len(ends), [None, offsets, pa.py_buffer(text)])
    payloads = pc.binary_replace_slice(lines, 0, len(head), _SHORT_HEAD)
    payloads = payloads.filter(pc.starts_with(lines, head))
    if len(payloads) != event_count:
        raise InDoubt
    try:
        payloads.cast(pa.string())
    except pa.ArrowInvalid as not_text:
        raise InDoubt from not_text
    return memoryview(payloads.buffers()[2])[: payloads.total_values_length]


def _source_of_order(event: dict[str, pa.Array]) -> pa.StructArray:
    """Returns the members of `source` that make an order, if all events are of one table."""
    source = _members(event["source"])
    names = (source[part] for part in NAME_PARTS if part in source)
    if any(pa.types.is_nested(name.type) or len(name.unique()) > 1 for name in names):
        raise InDoubt
    if "ts_ms" not in source or not _are_counts(source["ts_ms"]) or "total_order" in source:
        raise InDoubt
    if "transaction" in event:
        source["total_order"] = _members(event["transaction"]).get("total_order")
    wanted = (*PLACE, *FINER_PLACE, *TRANSACTION, "ts_ms")
    used = {name: source[name] for name in wanted if source.get(name) is not None}
    if not all(c.type == pa.string() or _are_counts(c.drop_null()) for c in used.values()):
        raise InDoubt
    return pa.record_batch(used).to_struct_array()


def _members(struct: pa.Array) -> dict[str, pa.Array]:
    if not pa.types.is_struct(struct.type):
        raise InDoubt
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


def _are_counts(column: pa.Array) -> bool:
    """Whether each value is a whole number, and neither negative nor null."""
    is_whole = column.type == pa.int64()
    return bool(is_whole and pc.greater_equal(column, 0).true_count == len(column))
