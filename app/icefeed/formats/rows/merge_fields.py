"""What inference must heed in the fields that a merge goes by: the keys, and `order_by`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from icefeed.schema.types import DOUBLE, NULL, STRING, Field, Scalar, Struct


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

    def _is_open(self, name: str) -> bool:
        """Whether the config leaves the field's type to inference."""
        path = self.configured.path_to(name)
        return path is None or path[-1].type == NULL


def _has_fractions(field: Field) -> bool:
    is_decimal = isinstance(field.type, Scalar) and field.type.name == "decimal"
    return field.exact and (is_decimal or field.type == DOUBLE)
