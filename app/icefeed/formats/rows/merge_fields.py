"""What inference must heed in the fields that a merge goes by: the keys, and `order_by`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from icefeed.formats.csv.header import NULL_WORDS
from icefeed.formats.rows.sample import Sample
from icefeed.schema.types import DOUBLE, NULL, STRING, Field, Scalar, Struct, map_fields

_ISO_TIME = r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|\+00:00)?"
# A date that begins with its day or month has a shorter first part.
_CODE = r"\w+|\w{4,}([:-]\w+)+"
_SORTABLE = re.compile(f"{_ISO_TIME}|{_CODE}")
_COUNTER = re.compile(r"0|[1-9]\d{0,8}")
"""Matches a number that is likely to gain a digit one day."""


@dataclass(frozen=True)
class MergeFields:
    """The config's keys and `order_by`, and the fields that it lists."""

    keys: Sequence[str]
    order_by: str | None
    configured: Struct

    def with_text_keys(self, schema: Struct, among: Struct) -> Struct:
        """Makes a string of each inferred key with fractions, so that 1.1 and 1.10 stay two keys.

        `among` has the fields whose values are mere text in the files.
        """
        keys = [schema.find(key) for key in self.keys if among.find(key) and self._is_open(key)]
        fields = (
            replace(field, type=STRING) if field in keys and _has_fractions(field) else field
            for field in schema.fields
        )
        return Struct(tuple(fields))

    def with_order_judged(self, schema: Struct, sample: Sample) -> Struct:
        """Sets `missorts` on `order_by`, if it was inferred as text that may sort wrongly."""
        name = self.order_by or ""
        path = schema.path_to(name)
        if not (path and path[-1].type == STRING and self._is_open(name)):
            return schema
        if _has_string(sample.stated_schema, path) or _has_string(sample.from_paths, path):
            return schema
        if _sort_as_text(_texts_at(path, sample.records)):
            return schema
        return map_fields(schema, lambda f: replace(f, missorts=True) if f == path[-1] else f)

    def _is_open(self, name: str) -> bool:
        """Whether the config leaves the field's type to inference."""
        path = self.configured.path_to(name)
        return path is None or path[-1].type == NULL


def _has_string(schema: Struct, path: Sequence[Field]) -> bool:
    found = schema.path_to(".".join(field.name for field in path))
    return found is not None and found[-1].type == STRING


def _texts_at(path: Sequence[Field], records: Sequence[Any]) -> set[str]:
    """Returns the values that the records have for the last of these nested fields."""
    values = records
    for field in path:
        reads = Struct((field,)).reads
        members = (pair for value in values if isinstance(value, dict) for pair in value.items())
        values = [value for name, value in members if value and reads(name)]
    return set(map(str, values)).difference(NULL_WORDS, path[-1].null_values)


def _sort_as_text(texts: Collection[str]) -> bool:
    """Whether the texts are times or codes of one width, which later ones are likely to keep."""
    if len(set(map(len, texts))) != 1 or all(map(_COUNTER.fullmatch, texts)):
        return False
    return all(map(_SORTABLE.fullmatch, texts))


def _has_fractions(field: Field) -> bool:
    is_decimal = isinstance(field.type, Scalar) and field.type.name == "decimal"
    return field.exact and (is_decimal or field.type == DOUBLE)
