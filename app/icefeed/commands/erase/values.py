"""Checks the column and the values that the user has named. No error quotes a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC

import pyarrow as pa

from icefeed.errors import ConfigError
from icefeed.schema.causes import BadValue
from icefeed.schema.erased import ErasedValues, as_texts
from icefeed.schema.types import STRING, UUID, Field, Scalar
from icefeed.schema.values import parse_value
from icefeed.tables.table import Table
from icefeed.worker.erased import scalar_path

_TYPES = ("string", "uuid", "int", "bigint", "decimal")
# Iceberg cuts a bound after 16 characters, and raises the last one of an upper bound.
_CHARACTERS_OF_A_CUT_BOUND = 15


@dataclass(frozen=True, repr=False)
class NamedValues:
    """The values to erase."""

    hashed: ErasedValues
    texts: frozenset[str]
    """The values themselves, which never leave this process."""

    @classmethod
    def parse(cls, table: Table, column: str, values: Sequence[str | int]) -> "NamedValues":
        path = scalar_path(table.info().schema, column)
        if path is None:
            raise ConfigError(
                f"{table.name} has no such column of single values. Name the column first, and "
                "then the values."
            )
        texts = [_as_text(path[-1], value, number) for number, value in enumerate(values, 1)]
        return cls(ErasedValues.of(path, table.uuid, texts), frozenset(texts))

    def are_in_bound(self, bound: str) -> bool:
        """Whether a column's least or greatest value shows one of them, or the start of one."""
        if self.hashed.words_in(bound):
            return True
        start = bound[:_CHARACTERS_OF_A_CUT_BOUND]
        return start != bound and any(text.startswith(start) for text in self.texts)


def _as_text(column: Field, value: str | int, number: int) -> str:
    """Returns a value as the table would give it back."""
    type_ = column.type
    assert isinstance(type_, Scalar)
    if type_.name not in _TYPES:
        raise ConfigError(
            f"The column {column.name!r} has the type {type_}. Name one that identifies the rows "
            "by a text, a UUID, a whole number or a decimal."
        )
    text = str(value)
    if value is None or not text.strip():
        raise ConfigError(f"Value {number} is empty. Check the variables in the command.")
    if type_ == STRING:
        return text
    try:
        parsed = parse_value(text, type_, UTC)
    except BadValue as error:
        raise ConfigError(
            f"Value {number} does not fit {column.name!r}, which has the type {type_}: it {error}."
        ) from None
    return str(parsed if type_ == UUID else as_texts(pa.array([parsed], column.arrow.type))[0])
