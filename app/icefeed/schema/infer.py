"""Infers a schema from sample records: for each field, the narrowest type that loses nothing.

`observed_struct` notes what some records show, `merged_struct` joins such observations, and
`decided_struct` turns the result into types that a table can have.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from icefeed.schema.numerals import Numerals, measure_numerals
from icefeed.schema.text import Cell, JoinedXmlText, Number, XmlElement, XmlText
from icefeed.schema.types import (
    BIGINT,
    BOOLEAN,
    DATE,
    DOUBLE,
    FLOAT,
    INT,
    NULL,
    STRING,
    TIMESTAMP,
    TIMESTAMP_NTZ,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    Type,
    array_of,
    fold_name,
)
from icefeed.schema.values import PLAIN_TRUTH, fits

_WRITTEN_DATE = r"\d{4}[-/]\d\d?[-/]\d\d?|(\d\d?[ -][a-z]{3,9}[ -]|[a-z]{3,9} \d\d?, )\d{4}"
_DATE = re.compile(_WRITTEN_DATE, re.IGNORECASE)
_DEEPEST = 32
# An object with more keys than this has data for keys, and is kept as JSON text.
_MOST_NESTED_FIELDS = 500
_INTEGER_DIGITS = {INT: 10, BIGINT: 19}
# Each type holds the values of those before it on its ladder.
_LADDERS = ((INT, BIGINT, DOUBLE), (FLOAT, DOUBLE), (DATE, TIMESTAMP_NTZ, TIMESTAMP))


def infer_type(values: Iterable[Any], names_zone: bool = False) -> Type:
    """Returns the narrowest type that holds all the values. See `observed_struct` for the flag."""
    return _decided_type(_observed_type(values, names_zone, depth=0), STRING) or STRING


def observed_struct(
    records: Iterable[Mapping[str, Any]], names_zone: bool = False, depth: int = 0
) -> Struct:
    """Returns what the records show of their fields, for `merged_struct` and `decided_struct`.

    A field that never had a value has the type NULL, which any other overrules. `names_zone`
    tells whether the config names source.timezone.
    """
    # Spark takes names that differ only in case for one column, so the first spelling stands.
    columns: dict[str, tuple[str, list[Any]]] = {}
    for record in records:
        for name, value in record.items():
            columns.setdefault(fold_name(name), (name, []))[1].append(value)
    fields = (
        Field(name, _observed_type(values, names_zone, depth)) for name, values in columns.values()
    )
    return Struct(tuple(fields))


def decided_struct(struct: Struct, unless_seen: Type | None = STRING) -> Struct:
    """Turns an observed struct into one that a table can have.

    A field that had no value gets the type `unless_seen`, and is left out if that is None. A field
    whose name is blank or unprintable is left out too.
    """
    fields: dict[str, Field] = {}
    for field in struct.fields:
        name = field.name.strip()
        if not (name and name.isprintable()):
            continue
        if type_ := _decided_type(field.type, unless_seen):
            fields.setdefault(fold_name(name), replace(field, name=name, type=type_))
    return Struct(tuple(fields.values()))


def merged_struct(first: Struct, second: Struct) -> Struct:
    """Returns a struct with the fields of both, whose types hold the values of both."""
    fields = {fold_name(field.name): field for field in first.fields}
    for field in second.fields:
        known = fields.setdefault(fold_name(field.name), field)
        fields[fold_name(field.name)] = _merged_field(known, field)
    return Struct(tuple(fields.values()))


def merged_type(first: Type, second: Type) -> Type:
    """Returns a type that holds the values of both. A string is the last resort."""
    if first == second or NULL in (first, second):
        return second if first == NULL else first
    match first, second:
        case Struct(), Struct():
            return merged_struct(first, second)
        case Array(), Array():
            return Array(_merged_field(first.item, second.item))
        case Map(), Map():
            return Map(first.key, _merged_field(first.value, second.value))
        case Numerals(), Numerals():
            return first.merged(second)
        case Scalar(), Scalar():
            return _merged_scalar(_decided_scalar(first), _decided_scalar(second))
    return STRING


def _merged_field(first: Field, second: Field) -> Field:
    return replace(first, type=merged_type(first.type, second.type))


def _decided_scalar(scalar: Scalar) -> Scalar:
    return scalar.decided() if isinstance(scalar, Numerals) else scalar


def _merged_scalar(first: Scalar, second: Scalar) -> Scalar:
    both = (first, second)
    for ladder in _LADDERS:
        if all(type_ in ladder for type_ in both):
            return max(both, key=ladder.index)
    if all(type_ in _INTEGER_DIGITS or type_.name == "decimal" for type_ in both):
        whole = max(_INTEGER_DIGITS.get(type_, type_.precision - type_.scale) for type_ in both)
        scale = max(type_.scale for type_ in both)
        return Scalar("decimal", whole + scale, scale) if whole + scale <= 38 else STRING
    return DOUBLE if all(type_ in (INT, BIGINT, FLOAT) for type_ in both) else STRING


def _decided_type(type_: Type, unless_seen: Type | None) -> Type | None:
    match type_:
        case Numerals():
            return type_.decided()
        case Struct(fields) if len(fields) > _MOST_NESTED_FIELDS:
            return STRING
        case Struct():
            struct = decided_struct(type_, unless_seen)
            return struct if struct.fields else unless_seen
        case Array(item):
            inner = _decided_type(item.type, unless_seen)
            return Array(replace(item, type=inner)) if inner else None
        case Map(key, value):
            inner = _decided_type(value.type, unless_seen)
            return Map(key, replace(value, type=inner)) if inner else None
    return unless_seen if type_ == NULL else type_


def _observed_type(values: Iterable[Any], names_zone: bool, depth: int) -> Type:
    present = [value for value in values if value is not None]
    if not present:
        return NULL
    if depth > _DEEPEST:
        return STRING
    if any(isinstance(value, list) for value in present):  # In XML, one item makes no array.
        present = [
            [value] if isinstance(value, XmlText | XmlElement) else value for value in present
        ]
    elif any(isinstance(value, XmlElement) for value in present):
        present = list(map(XmlElement.wrap_text, present))
    if all(isinstance(value, dict) for value in present):
        return observed_struct(present, names_zone, depth + 1)
    if all(isinstance(value, list) for value in present):
        items = (item for value in present for item in value)
        return array_of(_observed_type(items, names_zone, depth + 1))
    return _observed_scalar(present, names_zone)


def _observed_scalar(values: list[Any], names_zone: bool) -> Scalar:
    """Returns the type for values that are not all objects, nor all arrays.

    A JSON string, like a workbook's text cell, may be a date, but is never a number or a boolean.
    """
    if all(isinstance(value, bool) for value in values):
        return BOOLEAN
    if not all(isinstance(value, str | bool) for value in values):
        return STRING
    if any(type(value) is JoinedXmlText for value in values):
        return STRING
    # A blank cell is null in a column of any type but string.
    texts = {str(value).strip() for value in values if type(value) is not Cell or value.strip()}
    if not texts or texts == {"NO"}:  # Norway, as likely as not.
        return STRING
    if all(isinstance(value, Cell | Number | bool) for value in values):
        if all(re.fullmatch(PLAIN_TRUTH, text) for text in texts):
            return BOOLEAN
        if numerals := measure_numerals(texts):
            return numerals
    return _observed_time(texts, names_zone) if all(map(_DATE.match, texts)) else STRING


def _observed_time(texts: set[str], names_zone: bool) -> Scalar:
    """Returns the type for texts that all start with a date.

    A time without a zone is an instant only if the config says which zone it is in.
    """

    def all_fit(type_: Scalar) -> bool:
        return all(fits(text, type_, exact=True) for text in texts)

    if all(map(_DATE.fullmatch, texts)):
        return DATE if all_fit(DATE) else STRING
    if not names_zone and any(fits(text, TIMESTAMP_NTZ) for text in texts):
        return TIMESTAMP_NTZ if all_fit(TIMESTAMP_NTZ) else STRING
    return TIMESTAMP if all_fit(TIMESTAMP) else STRING
