"""Reads a change that deletes for its key and its order, so that no other value rejects it.

Beside the key, DMS may write nulls, and Debezium writes fillers such as "" and 0.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.plan import Deletes
from icefeed.schema.conform import Conformed, Conformer
from icefeed.schema.own_columns import CHANGE_OP, OF_CHANGES
from icefeed.schema.types import Field, Struct, with_each


class Blanker:
    """Puts null in place of the values that a delete does not need."""

    def __init__(self, deletes: Deletes | None, schema: Struct | None) -> None:
        self._needed: Struct | None = None
        if deletes and schema and not (deletes.are_transformed or deletes.are_stored):
            self._needed = _needed_fields(deletes, schema)

    def row(self, row: dict[str, Any]) -> dict[str, Any]:
        """Takes the values of one delete."""
        return {name: value if self._keeps(name) else None for name, value in row.items()}

    def batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Takes changes of any kind."""
        if self._needed is None or not (is_delete := _are_deletes(batch)).any():
            return batch
        others = pa.array(np.arange(batch.num_rows), mask=is_delete)
        names = batch.schema.names
        columns = [
            column if self._keeps(name) else column.take(others)
            for name, column in zip(names, batch.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, names)

    def _keeps(self, name: str) -> bool:
        return self._needed is None or name in OF_CHANGES or self._needed.reads(name)


class ChangeConformer(Conformer):
    """Holds a delete to `required` and to the fields' rules only in its key and its order."""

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
        lenient = super().conform(batch, self._lenient(schema), given)
        of_others = {at: cause for at, cause in strict.causes.items() if not is_delete[at]}
        causes = lenient.causes | of_others
        keep = [at not in causes for at in range(batch.num_rows) if at not in lenient.causes]
        return Conformed(lenient.rows.filter(pa.array(keep, pa.bool_())), causes)

    def _lenient(self, schema: Struct) -> Struct:
        def excused(field: Field) -> Field:
            rules = field.rules if self._deletes.are_stored else ()
            return replace(field, demanded=False, rules=rules)

        needed = _needed_fields(self._deletes, schema).by_name
        return Struct(tuple(needed.get(f.name, f) for f in with_each(schema, excused).fields))


def _needed_fields(deletes: Deletes, schema: Struct) -> Struct:
    paths = filter(None, map(schema.path_to, deletes.needs))
    return Struct(tuple({path[0].name: path[0] for path in paths}.values()))


def _are_deletes(batch: pa.RecordBatch) -> np.ndarray:
    is_delete = pc.equal(batch[CHANGE_OP.name], "D").fill_null(False)
    return np.asarray(is_delete.to_numpy(zero_copy_only=False))
