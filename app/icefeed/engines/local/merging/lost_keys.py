"""Finds keys of a table that its rebuilt draft lacks, without holding either's keys in memory."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from icefeed.engines.local.merging.folder import merge_folder
from icefeed.engines.local.merging.scanner import scan_files
from icefeed.engines.local.merging.scanning import Scan
from icefeed.engines.local.merging.spool import SpooledRange, split_keys
from icefeed.engines.local.table import LocalTable
from icefeed.feed.engine import Engine
from icefeed.merge.arrays import key_ids
from icefeed.schema.types import Struct, plain_arrow

_EXAMPLES = 3


def some_keys_not_in(
    engine: Engine, table: LocalTable, draft: LocalTable, keys: Sequence[str]
) -> list[str]:
    """Returns a few of the table's keys that the draft lacks, compared in the table's types.

    A key column that the table does not have yet is left out, and without any nothing matches.
    """
    columns = Struct(tuple(field for key in keys if (field := table.info().schema.find(key))))
    if not columns.fields:
        return ["any, since the table lacks the key's columns"] if table.has_rows() else []
    schema = pa.schema(plain_arrow(columns))
    in_draft = Struct(tuple(filter(None, map(draft.info().schema.find, schema.names))))
    old_scan = Scan(columns, schema, schema.names)
    new_scan = Scan(in_draft, schema, schema.names, convert=partial(_in_types_of, schema))
    with merge_folder() as folder:
        old = scan_files(engine, old_scan, table.files(), table.stores, folder)
        new = scan_files(engine, new_scan, draft.files(), draft.stores, folder)
        ranges = split_keys([old, new], engine.cores)
        tasks = [(old.select(key_range), new.select(key_range)) for key_range in ranges]
        found = engine.map(_examples_of_lost_keys, tasks)
    return [key for examples in found for key in examples][:_EXAMPLES]


def _examples_of_lost_keys(task: tuple[SpooledRange, SpooledRange]) -> list[str]:
    old, new = (selection.read() for selection in task)
    (old_ids, new_ids), _ = key_ids([old, new], old.column_names)
    lost = old.take(np.flatnonzero(~np.isin(old_ids, new_ids))[:_EXAMPLES])
    return [
        json.dumps(key, separators=(",", ":"), ensure_ascii=False, default=str)
        for key in lost.to_pylist()
    ]


def _in_types_of(schema: pa.Schema, keys: pa.Table) -> pa.Table:
    pairs = zip(keys.columns, schema.types, strict=True)
    return pa.table(
        [_cast_or_null(one.combine_chunks(), kind) for one, kind in pairs], schema=schema
    )


def _cast_or_null(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts the values, with null for each that the type cannot hold."""
    try:
        return values.cast(kind)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(values), kind)
    except pa.ArrowInvalid:
        if len(values) == 1:
            return pa.nulls(1, kind)
    halves = (values[: len(values) // 2], values[len(values) // 2 :])
    return pa.concat_arrays([_cast_or_null(half, kind) for half in halves])
