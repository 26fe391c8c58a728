"""Folds each key's records into one change, as if they were applied one after another.

The change says what to do with whatever row is stored, so of that row only `order_by` is read.
"""

from collections.abc import Sequence

from icefeed.config.settings import Destination
from icefeed.schema.types import Struct, Type
from icefeed.staging.positions import POSITION
from icefeed.tables.sql import quoted
from icefeed.tables.transform import DELETES

CHANGE = "_icefeed_change"
"""A struct of flags. `deleted`: the last record that applied was a delete. `whole`: a null is a
value, not a gap. `anew`: the stored row was deleted on the way, so nothing of it is kept."""

_BY_POSITION = "(a, b) -> CAST(sign(a.position - b.position) AS INT)"


def folded_changes(
    view: str,
    columns: Struct,
    target: str,
    keys: Sequence[str],
    order: Sequence[str],
    destination: Destination,
) -> str:
    """A query, without the keys whose records are all late. `order` is a path, or empty."""
    names = ", ".join(quoted(field.name) for field in columns.fields)
    record = f"named_struct('position', {POSITION}, 'deletes', {DELETES}, 'row', struct({names}))"
    aliased = ", ".join(f"t.{quoted(key)} AS k{index}" for index, key in enumerate(keys))
    grouped = f"GROUP BY {', '.join(f't.{quoted(key)}' for key in keys)}"
    source = f"(SELECT {aliased}, collect_list({record}) AS records FROM {view} t {grouped})"
    if order:
        source += f""" LEFT JOIN (
            SELECT {aliased}, max(t.{quoted(*order)}) AS stored FROM {target} t
            LEFT SEMI JOIN {view} b ON {same_key("t", "b", keys)} {grouped}
        ) USING ({", ".join(f"k{index}" for index in range(len(keys)))})"""
    start = _state("get(records, -1).row", "stored" if order else "0", *["false"] * 3)
    step = _step(columns, order, destination)
    fold = f"aggregate(array_sort(records, {_BY_POSITION}), {start}, (s, r) -> {step})"
    # Behind explode(), the optimiser cannot copy the fold into each place that uses it.
    return f"""
        SELECT f.row.*, struct(f.deleted, f.whole, f.anew) AS {CHANGE}
        FROM (SELECT explode(array({fold})) AS f FROM {source}) WHERE f.row IS NOT NULL"""


def same_key(left: str, right: str, keys: Sequence[str]) -> str:
    return " AND ".join(f"{left}.{quoted(key)} = {right}.{quoted(key)}" for key in keys)


def overlay(old: str, new: str, type_: Type) -> str:
    """`new` where it has a value, inside structs too."""
    if not isinstance(type_, Struct):
        return f"coalesce({new}, {old})"
    names = [(quoted(field.name), field.type) for field in type_.fields]
    members = ", ".join(f"{overlay(f'{old}.{n}', f'{new}.{n}', t)} AS {n}" for n, t in names)
    return f"IF({new} IS NULL, {old}, struct({members}))"


def _step(columns: Struct, order: Sequence[str], destination: Destination) -> str:
    """The state `s` after the record `r`."""
    time = f"r.row.{quoted(*order)}" if order else "0"
    is_soft = destination.soft_delete
    patched = overlay("s.row", "r.row", columns)
    if not is_soft:
        patched = f"IF(s.deleted, r.row, {patched})"
    if destination.partial:
        update = _state(patched, time, "false", "s.whole", "s.anew")
    else:
        update = _state("r.row", time, "false", "true", "s.anew")
    if is_soft:
        delete = _state(patched, time, "true", "s.whole", "false")
    else:  # With the row goes its time, so whatever follows applies.
        delete = _state("r.row", f"IF(false, {time}, NULL)", "true", "true", "true")
    is_late = f"s.latest IS NOT NULL AND ({time} IS NULL OR {time} < s.latest)"
    return f"CASE WHEN {is_late} THEN s WHEN r.deletes THEN {delete} ELSE {update} END"


def _state(*values: str) -> str:
    names = ("row", "latest", "deleted", "whole", "anew")
    return f"named_struct({', '.join(f'{n!r}, {v}' for n, v in zip(names, values, strict=True))})"
