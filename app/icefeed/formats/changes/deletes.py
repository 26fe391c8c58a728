"""Reads only the key and the order of a delete, so that none of its other values rejects it.

In the other columns, DMS may write nulls, and Debezium writes fillers such as "" and 0.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.plan import Deletes
from icefeed.schema.conform import Conformed, Conformer
from icefeed.schema.own_columns import CHANGE_COLUMN_NAMES, CHANGE_OP
from icefeed.schema.types import Field, Struct, map_fields


class DeleteBlanker:
    """Puts null in place of the values that a delete does not need."""

    def __init__(self, deletes: Deletes | None, schema: Struct | None) -> None:
        self._needed: Struct | None = None  # None if a delete keeps all its values.
        if deletes and schema and not (deletes.are_transformed or deletes.are_stored):
            self._needed = top_level_fields(deletes.needs, schema)

    def row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Blanks the values of one delete."""
        return {name: value if self._keeps(name) else None for name, value in row.items()}

    def batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Blanks the deletes in a batch of changes of any kind."""
        if self._needed is None:
            return batch
        is_delete = _are_deletes(batch)
        if not is_delete.any():
            return batch
        positions_or_null = pa.array(np.arange(batch.num_rows), mask=is_delete)
        names = batch.schema.names
        columns = [
            column if self._keeps(name) else column.take(positions_or_null)
            for name, column in zip(names, batch.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, names)

    def _keeps(self, name: str) -> bool:
        return self._needed is None or name in CHANGE_COLUMN_NAMES or self._needed.reads(name)


class ChangeConformer(Conformer):
    """A conformer that applies `required` and the fields' rules only to a delete's key and order.

    Where a delete's other values are stored, their rules apply too.
    """

    def __init__(self, deletes: Deletes, *args: Any, **kwargs: Any) -> None:
        """The other arguments are those of a Conformer."""
        super().__init__(*args, **kwargs)
        self._deletes = deletes

    def conform(
        self, batch: pa.RecordBatch, schema: Struct, given: Mapping[str, pa.Array]
    ) -> Conformed:
        strict = super().conform(batch, schema, given)
        if not strict.causes:
            return strict
        is_delete = _are_deletes(batch)
        if not is_delete[list(strict.causes)].any():
            return strict
        lenient = super().conform(batch, self._lenient_schema(schema), given)
        causes = lenient.causes | {
            position: cause for position, cause in strict.causes.items() if not is_delete[position]
        }
        passed = (position for position in range(batch.num_rows) if position not in lenient.causes)
        keep = [position not in causes for position in passed]
        return Conformed(lenient.rows.filter(pa.array(keep, pa.bool_())), causes)

    def _lenient_schema(self, schema: Struct) -> Struct:
        def excused(field: Field) -> Field:
            rules = field.rules if self._deletes.are_stored else ()
            return replace(field, demanded=False, rules=rules)

        needed = top_level_fields(self._deletes.needs, schema).by_name
        excused_fields = map_fields(schema, excused).fields
        return Struct(tuple(needed.get(field.name, field) for field in excused_fields))


def top_level_fields(dotted_names: Collection[str], schema: Struct) -> Struct:
    """Returns the top-level fields that hold these fields, such as the keys and `order_by`."""
    paths = filter(None, map(schema.path_to, dotted_names))
    return Struct(tuple({path[0].name: path[0] for path in paths}.values()))


def _are_deletes(batch: pa.RecordBatch) -> np.ndarray:
    is_delete = pc.equal(batch[CHANGE_OP.name], "D").fill_null(False)
    return np.asarray(is_delete.to_numpy(zero_copy_only=False))
