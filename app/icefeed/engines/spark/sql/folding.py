"""Folds each key's records into one change, as if they were applied one after another.

The change says what to do with whatever row is stored, so of that row only `order_by` is read.
"""

from icefeed.config.settings import Settings
from icefeed.engines.spark.sql.deletes import DELETED_AS_OF, Keying
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import DELETES
from icefeed.engines.spark.sql.unchanged import with_unchanged
from icefeed.schema.types import Struct, Type
from icefeed.staging.positions import POSITION

CHANGE = "_icefeed_change"
"""A struct of flags. `deleted`: the last record that applied was a delete. `whole`: a null is a
value, not a gap. `anew`: the stored row was deleted on the way, so nothing of it is kept."""

_BY_POSITION = "CAST(sign(a.position - b.position) AS INT)"


def folded_changes(
    view: str,
    columns: Struct,
    target: str,
    deleted: str | None,
    keying: Keying,
    settings: Settings,
) -> str:
    """A query, without the keys whose records are all late. `deleted` is `remembered`."""
    names = ", ".join(quoted(field.name) for field in columns.fields)
    record = f"named_struct('position', {POSITION}, 'deletes', {DELETES}, 'row', struct({names}))"
    aliased = ", ".join(f"{key} AS k{index}" for index, key in enumerate(keying.key_of("t")))
    grouped = f"GROUP BY {', '.join(keying.key_of('t'))}"
    source = f"(SELECT {aliased}, collect_list({record}) AS records FROM {view} t {grouped})"
    using = f"USING ({', '.join(f'k{index}' for index in range(len(keying.keys)))})"
    latest = "0"
    if keying.order:
        latest = "stored"
        source += f""" LEFT JOIN (
            SELECT {aliased}, max({keying.order_of("t")}) AS stored, true AS is_stored
            FROM {target} t LEFT SEMI JOIN {view} b ON {keying.same_key("t", "b")} {grouped}
        ) {using}"""
    if deleted:
        latest = f"IF(is_stored, stored, {DELETED_AS_OF})"
        source += f" LEFT JOIN (SELECT {aliased}, {DELETED_AS_OF} FROM ({deleted}) t) {using}"
    start = _state("get(records, -1).row", latest, *["false"] * 3)
    step, comparison = _step(columns, keying, settings), _BY_POSITION
    if settings.source.changes and keying.order:  # An event may need the values of an earlier one.
        a, b = keying.order_of("a.row"), keying.order_of("b.row")
        comparison = f"CASE WHEN {a} < {b} THEN -1 WHEN {a} > {b} THEN 1 ELSE {comparison} END"
    fold = f"aggregate(array_sort(records, (a, b) -> {comparison}), {start}, (s, r) -> {step})"
    # Behind explode(), the optimiser cannot copy the fold into each place that uses it.
    return f"""
        SELECT f.row.*, struct(f.deleted, f.whole, f.anew) AS {CHANGE}
        FROM (SELECT explode(array({fold})) AS f FROM {source}) WHERE f.row IS NOT NULL"""


def overlay(old: str, new: str, type_: Type) -> str:
    """`new` where it has a value, inside structs too."""
    if not isinstance(type_, Struct):
        return f"coalesce({new}, {old})"
    names = [(quoted(field.name), field.type) for field in type_.fields]
    members = ", ".join(f"{overlay(f'{old}.{n}', f'{new}.{n}', t)} AS {n}" for n, t in names)
    return f"IF({new} IS NULL, {old}, struct({members}))"


def _step(columns: Struct, keying: Keying, settings: Settings) -> str:
    """The state `s` after the record `r`."""
    time = keying.order_of("r.row") if keying.order else "0"
    destination, row = settings.destination, "r.row"
    is_soft = destination.soft_delete
    if settings.source.changes == "debezium":
        row = with_unchanged("s.row", row, columns, "s.row IS NOT NULL AND NOT s.deleted")
    patched = overlay("s.row", row, columns)
    if not is_soft:
        patched = f"IF(s.deleted, r.row, {patched})"
    if destination.partial:
        update = _state(patched, time, "false", "s.whole", "s.anew")
    else:
        update = _state(row, time, "false", "true", "s.anew")
    if is_soft:
        delete = _state(patched, time, "true", "s.whole", "false")
    else:
        delete = _state("r.row", time, "true", "true", "true")
    is_late = f"s.latest IS NOT NULL AND ({time} IS NULL OR {time} < s.latest)"
    return f"CASE WHEN {is_late} THEN s WHEN r.deletes THEN {delete} ELSE {update} END"


def _state(*values: str) -> str:
    names = ("row", "latest", "deleted", "whole", "anew")
    return f"named_struct({', '.join(f'{n!r}, {v}' for n, v in zip(names, values, strict=True))})"
