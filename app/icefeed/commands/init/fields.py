"""Improves on the inferred fields with guesses that the reader of a drafted config can check."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from icefeed.feed.source import Source
from icefeed.formats.csv.exported_values import exported_type
from icefeed.formats.csv.header import NULL_WORDS, UNNAMED
from icefeed.formats.rows.inference import Inferred
from icefeed.formats.rows.sample import Sample
from icefeed.schema.causes import RejectCode
from icefeed.schema.infer import decided_struct, observed_struct
from icefeed.schema.types import (
    BINARY,
    DOUBLE,
    STRING,
    Array,
    Field,
    Scalar,
    Struct,
    all_exact,
    as_exact,
)

_MONEY = re.compile("amount|amt|balance|cost|fee|price|revenue|salary|tax|total", re.IGNORECASE)
_PLACES = re.compile(r"[^a-zA-Z]*?(?:[.,](\d+))?[)-]?")
"""Matches a number without an exponent, and captures its decimal places."""
_TOO_MANY_PLACES = 99


def refined_fields(schema: Struct, sample: Sample, format_: str) -> list[Field]:
    """Returns the inferred fields, with decimals for money and the types of a database's export."""
    fields = []
    for field in schema.fields:
        values = [record.get(field.name) for record in sample.records]
        field = _with_money_as_decimal(field, values)
        if field.awaited and UNNAMED.fullmatch(field.name):
            field = replace(field, awaited=False)  # It holds the place of the columns after it.
        if format_ == "csv":
            field = _with_exported_type(field, values)
        fields.append(field)
    return fields


def make_blobs_binary(inferred: Inferred) -> None:
    """Makes binary each column that is not valid text, since MySQL writes bytes as they are."""
    blobs = {r.cause.field for r in inferred.rejects if r.cause.code == RejectCode.ENCODING}
    inferred.rejects = [r for r in inferred.rejects if r.cause.code != RejectCode.ENCODING]
    fields = inferred.schema.fields
    inferred.schema = Struct(tuple(Field(f.name, BINARY) if f.name in blobs else f for f in fields))


def fields_outside_xml_rows(taken: Struct, sample: Sample, source: Source) -> list[Field]:
    """Returns a field for each value around the rows of XML, such as an invoice's number."""
    from icefeed.formats.xml.proposals import sample_outside_values, with_short_names

    records = sample_outside_values(sample.files, source.stores, source.options)
    fields = all_exact(decided_struct(observed_struct(records))).fields
    refined = [_with_money_as_decimal(f, [r.get(f.name) for r in records]) for f in fields]
    return with_short_names(refined, taken)


def _with_exported_type(field: Field, values: Sequence[Any]) -> Field:
    """Gives a column of Postgres' bytes or arrays its type."""
    if field.type != STRING or field.awaited:
        return field
    type_ = exported_type([value for value in values if value is not None])
    if type_ == BINARY or isinstance(type_, Array):
        return as_exact(replace(field, type=type_))
    return field


def _with_money_as_decimal(field: Field, values: Sequence[Any]) -> Field:
    """Makes a decimal of a double that holds money, since a double cannot hold 0.10.

    Money is known by its name, or by having two places in every value.
    """
    values = [value for value in values if value is not None]
    match field.type:
        case Struct(members) if all(isinstance(value, dict) for value in values):
            inner = (
                _with_money_as_decimal(m, [value.get(m.name) for value in values]) for m in members
            )
            return replace(field, type=Struct(tuple(inner)))
        case Array(item) if all(isinstance(value, list) for value in values):
            items = [each for value in values for each in value]
            return replace(field, type=Array(_with_money_as_decimal(item, items)))
    if field.type != DOUBLE or not values or not all(isinstance(value, str) for value in values):
        return field
    numbers = [
        _PLACES.fullmatch(value.strip()) for value in values if value.strip() not in NULL_WORDS
    ]
    places = {len(number[1] or "") if number else _TOO_MANY_PLACES for number in numbers}
    if places == {2} or (_MONEY.search(field.name) and max(places, default=0) <= 6):
        scale = max(*places, 2)
        return replace(field, type=Scalar("decimal", 16 + scale, scale))
    return field
