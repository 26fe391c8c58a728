"""Splits a record into what the schema can hold, and the rest for `_rescued_data`."""

from datetime import tzinfo
from typing import Any

import pyarrow as pa

from icefeed.schema.causes import BadRow, BadValue, RejectCode
from icefeed.schema.columns import convert_column
from icefeed.schema.records import Shaper, as_container, checked_text, is_null_word
from icefeed.schema.rules import rule_breaches
from icefeed.schema.types import STRING, Array, Field, Map, Scalar, Struct, joined
from icefeed.schema.values import parse_value

RESCUED = Field("_rescued_data", STRING)
WHOLE_RECORD_KEY = "_corrupt_record"


class Rescuer:
    """The rest has the record's own shape, with only what was left out."""

    def __init__(self, shaper: Shaper, zone: tzinfo, unknown: bool, bad_value: bool) -> None:
        self.found_unfit = False
        """In the last record."""
        self._shaper = shaper
        self._zone = zone
        self._rescues_unknown = unknown
        self._rescues_unfit = bad_value

    def row(self, record: dict[str, Any], schema: Struct) -> tuple[dict[str, Any], Any]:
        self.found_unfit = False
        return self._struct(record, schema, "")

    def _struct(self, record: dict[str, Any], struct: Struct, path: str) -> tuple[Any, Any]:
        values, unknown = self._shaper.members(record, struct, path)
        row, rest = {}, {}
        for name, value in values.items():
            row[name], rest[name] = self._value(value, struct.by_name[name], joined(path, name))
        for name, value in unknown.items() if self._rescues_unknown else ():
            # A member may lose its own field to a `from`, and must not hide what that one held.
            rest[name if rest.get(name) is None else f"{name} (unused)"] = value
        return row, _present(rest)

    def _value(self, value: Any, field: Field, path: str) -> tuple[Any, Any]:
        try:
            return (
                (None, None)
                if value is None or is_null_word(value, field)
                else self._split(value, field, path)
            )
        except (BadRow, BadValue) as fault:
            if fault.code == RejectCode.UNKNOWN_FIELD or not self._rescues_unfit:
                raise
            self.found_unfit = True
            return None, value

    def _split(self, value: Any, field: Field, path: str) -> tuple[Any, Any]:
        type_ = field.type
        if isinstance(type_, Scalar):
            if (text := self._shaper.shaped(value, field, path)) is None:
                return None, None
            if self._rescues_unfit and type_ != STRING:
                parse_value(text, type_, self._zone, field.after_shaping.format, field.exact)
            if self._rescues_unfit and field.rules:
                self._check_rules(text, field, type_, path)
            return text, None
        value = as_container(value, type_, path)
        match type_:
            case Struct():
                return self._struct(value, type_, path)
            case Array(item):
                pairs = [self._value(element, item, path) for element in value]
                rests = [rest for _, rest in pairs]
                has_rest = any(rest is not None for rest in rests)
                return [kept for kept, _ in pairs], rests if has_rest else None
            case Map(key, item):
                if self._rescues_unfit and key.type != STRING and isinstance(key.type, Scalar):
                    for name in value:
                        parse_value(name, key.type, self._zone)
                split = {
                    checked_text(k, path): self._value(v, item, path) for k, v in value.items()
                }
                rest = _present({name: rest for name, (_, rest) in split.items()})
                return [(name, kept) for name, (kept, _) in split.items()], rest

    def _check_rules(self, text: str, field: Field, type_: Scalar, path: str) -> None:
        column = pa.array([text], pa.string())
        if type_ != STRING:
            column = convert_column(column, type_, self._zone, field.after_shaping.format).array
        for cause in rule_breaches(column, field, self._zone, path).values():
            raise cause


def _present(members: dict[str, Any]) -> dict[str, Any] | None:
    return {name: value for name, value in members.items() if value is not None} or None
