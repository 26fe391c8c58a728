"""A schema from sample records: for each field, the narrowest type that all its values fit."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC
from typing import Any

from icefeed.schema.records import Number
from icefeed.schema.types import (
    BIGINT,
    BOOLEAN,
    DATE,
    DOUBLE,
    STRING,
    TIMESTAMP,
    Field,
    Scalar,
    Struct,
    Type,
    array_of,
    folded,
)
from icefeed.schema.values import Unfit, parse_value

# Narrower than what the types accept: 00123 and +4930123 are codes, and 1.0 is no integer.
_SPELLINGS = {
    BOOLEAN: re.compile("true|false", re.IGNORECASE),
    BIGINT: re.compile(r"-?(0|[1-9]\d*)"),
    DOUBLE: re.compile(r"-?((0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d+)?|\.\d+|Infinity)|NaN"),
    DATE: re.compile(r"\d{4}-\d\d-\d\d"),
    TIMESTAMP: re.compile(r"\d{4}-\d\d-\d\d.*"),
}
_DEEPEST = 32


class Cell(str):
    """Text that has no type of its own, as in CSV or a folder's name."""


def infer_schema(records: Iterable[Mapping[str, Any]]) -> Struct:
    return _struct(records, depth=0)


def infer_type(values: Iterable[Any], depth: int = 0) -> Type:
    present = [value for value in values if value is not None]
    if not present or depth > _DEEPEST:
        return STRING
    if all(isinstance(value, dict) for value in present):
        struct = _struct(present, depth + 1)
        return struct if struct.fields else STRING
    if all(isinstance(value, list) for value in present):
        return array_of(infer_type((item for value in present for item in value), depth + 1))
    return next((type_ for type_ in _SPELLINGS if all(_is(v, type_) for v in present)), STRING)


def _struct(records: Iterable[Mapping[str, Any]], depth: int) -> Struct:
    # Spark takes names that differ only in case for one column, so the first spelling stands.
    columns: dict[str, tuple[str, list[Any]]] = {}
    for record in records:
        for name, value in record.items():
            if folded(name):
                columns.setdefault(folded(name), (name.strip(), []))[1].append(value)
    return Struct(tuple(Field(name, infer_type(seen, depth)) for name, seen in columns.values()))


def _is(value: Any, type_: Scalar) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bool) and type_ == BOOLEAN
    if not isinstance(value, Cell | Number) and type_ not in (DATE, TIMESTAMP):
        return False
    if not _SPELLINGS[type_].fullmatch(value.strip()):
        return False
    try:
        parse_value(value, type_, UTC)
    except Unfit:
        return False
    return True
