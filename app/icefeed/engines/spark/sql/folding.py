"""Folds each key's records into one change, as if they were applied one after another.

The change says what to do with whatever row is stored, so of that row only `order_by` is read.
"""

from icefeed.config.settings import Settings
from icefeed.engines.spark.sql import change_orders
from icefeed.engines.spark.sql.deletes import DELETED_AS_OF, MergeKey
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import IS_DELETE
from icefeed.engines.spark.sql.unchanged import is_unchanged, with_unchanged
from icefeed.schema.types import Struct, Type, walk
from icefeed.worker.positions import POSITION

CHANGE = "_icefeed_change"
"""The column of flags that describe a change.

`deleted`: the last record that applied was a delete.
`whole`: a null is a value, not a gap.
`anew`: the stored row was deleted on the way, so nothing of it is kept.
"""

_NUMBER, _APPLIES, _IS_RELEVANT = "_icefeed_number", "_icefeed_applies", "_icefeed_tells"
_BY_POSITION = "CAST(sign(a.position - b.position) AS INT)"


def folded_changes(
    view: str,
    columns: Struct,
    target: str,
    deleted: str | None,
    merge_key: MergeKey,
    settings: Settings,
) -> str:
    """Returns a query for each key's change: its values and CHANGE.

    A key whose records are all late has none. `deleted` is from `deletes.remembered_query`.
    """
    names = ", ".join(quoted(field.name) for field in columns.fields)
    record = f"named_struct('position', {POSITION}, 'deletes', {IS_DELETE}, 'row', struct({names}))"
    aliased = ", ".join(
        f"{key} AS k{index}" for index, key in enumerate(merge_key.key_columns("t"))
    )
    grouped = f"GROUP BY {', '.join(merge_key.key_columns('t'))}"
    relevant = _relevant_records(view, columns, merge_key, settings)
    source = f"(SELECT {aliased}, collect_list({record}) AS records FROM {relevant} t {grouped})"
    using = f"USING ({', '.join(f'k{index}' for index in range(len(merge_key.keys)))})"
    latest = "0"
    if merge_key.order:
        latest = "stored"
        source += f""" LEFT JOIN (
            SELECT {aliased}, max({merge_key.order_column("t")}) AS stored, true AS is_stored
            FROM {target} t LEFT SEMI JOIN {view} b ON {merge_key.same_key("t", "b")} {grouped}
        ) {using}"""
    if deleted:
        latest = f"IF(is_stored, stored, {DELETED_AS_OF})"
        source += f" LEFT JOIN (SELECT {aliased}, {DELETED_AS_OF} FROM ({deleted}) t) {using}"
    start = _state("get(records, -1).row", latest, deleted="false", whole="false", anew="false")
    step = _step(columns, merge_key, settings)
    comparison = _BY_POSITION
    if (
        settings.source.changes and merge_key.order
    ):  # An event may need the values of an earlier one.
        a, b = merge_key.order_column("a.row"), merge_key.order_column("b.row")
        comparison = f"CASE WHEN {a} < {b} THEN -1 WHEN {a} > {b} THEN 1 ELSE {comparison} END"
    fold = f"aggregate(array_sort(records, (a, b) -> {comparison}), {start}, (s, r) -> {step})"
    # Behind explode(), the optimiser cannot copy the fold into each place that uses it.
    return f"""
        SELECT f.row.*, struct(f.deleted, f.whole, f.anew) AS {CHANGE}
        FROM (SELECT explode(array({fold})) AS f FROM {source}) WHERE f.row IS NOT NULL"""


def overlay(old: str, new: str, type_: Type) -> str:
    """Returns SQL that is `new` where that has a value and otherwise `old`, inside structs too."""
    if not isinstance(type_, Struct):
        return f"coalesce({new}, {old})"
    names = [(quoted(field.name), field.type) for field in type_.fields]
    members = ", ".join(f"{overlay(f'{old}.{n}', f'{new}.{n}', t)} AS {n}" for n, t in names)
    return f"IF({new} IS NULL, {old}, struct({members}))"


def _relevant_records(view: str, columns: Struct, merge_key: MergeKey, settings: Settings) -> str:
    """Returns a query for the few records of each key that affect its change.

    The fold holds a key's records in memory, so the others are left out. Those that count are the
    last delete, the last other record, and the last to give each value. Records that apply are in
    order, so whatever is late for the stored row comes before them.
    """
    destination = settings.destination
    is_debezium = settings.source.changes == "debezium"
    is_patched = destination.partial or destination.soft_delete
    if is_debezium and is_patched:
        return view
    is_update = f"{IS_DELETE} IS NOT TRUE"
    marks = [IS_DELETE, is_update]
    if is_patched:
        paths = (p for p in walk(columns) if all(isinstance(f.type, Struct) for f in p[:-1]))
        marks += [f"t.{quoted(*(field.name for field in path))} IS NOT NULL" for path in paths]
    if is_debezium:
        for field in columns.fields:
            if unchanged := is_unchanged("t", field):
                marks.append(f"{is_update} AND NOT {unchanged}")
    key = f"PARTITION BY {', '.join(merge_key.key_columns('t'))}"
    time = merge_key.order_column("t") if merge_key.order else "0"
    order = f"{time}, {POSITION}" if settings.source.changes and merge_key.order else POSITION
    so_far = f"OVER ({key} ORDER BY {order} ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW)"
    numbered = f"""SELECT *, count(1) {so_far} AS {_NUMBER},
        {time} <=> max({time}) {so_far} AS {_APPLIES} FROM {view} t"""
    lasts = ", ".join(f"max(IF({mark}, {_NUMBER}, 0)) OVER ({key})" for mark in marks)
    return f"""(SELECT * FROM (
        SELECT *, {_NUMBER} IN ({lasts}) AS {_IS_RELEVANT} FROM ({numbered}) t WHERE {_APPLIES}
    ) WHERE {_IS_RELEVANT})"""


def _step(columns: Struct, merge_key: MergeKey, settings: Settings) -> str:
    """Returns SQL for one step of the fold: the state `s` after the record `r`."""
    time = merge_key.order_column("r.row") if merge_key.order else "0"
    destination = settings.destination
    row = "r.row"
    is_soft = destination.soft_delete
    if settings.source.changes == "debezium":
        row = with_unchanged("s.row", row, columns, "s.row IS NOT NULL AND NOT s.deleted")
    patched = overlay("s.row", row, columns)
    if not is_soft:
        patched = f"IF(s.deleted, r.row, {patched})"
    if destination.partial:
        update = _state(patched, time, deleted="false", whole="s.whole", anew="s.anew")
    else:
        update = _state(row, time, deleted="false", whole="true", anew="s.anew")
    if is_soft:
        delete = _state(patched, time, deleted="true", whole="s.whole", anew="false")
    else:
        delete = _state("r.row", time, deleted="true", whole="true", anew="true")
    is_late = f"s.latest IS NOT NULL AND ({time} IS NULL OR {time} < s.latest)"
    if change_orders.are_in_use(settings):
        is_late += f" OR {change_orders.is_before_bare(time, 's.latest')}"
    return f"CASE WHEN {is_late} THEN s WHEN r.deletes THEN {delete} ELSE {update} END"


def _state(row: str, latest: str, deleted: str, whole: str, anew: str) -> str:
    """Returns SQL for the fold's state: the row so far, its order, and the flags of CHANGE."""
    flags = f"'deleted', {deleted}, 'whole', {whole}, 'anew', {anew}"
    return f"named_struct('row', {row}, 'latest', {latest}, {flags})"
