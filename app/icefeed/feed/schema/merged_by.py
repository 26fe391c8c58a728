"""Records how a job merges into its table, and refuses a config that the stored rows do not fit.

The record is a property of the ledger, which a merge sets before it commits. A rebuild starts a new
one. Release 0.2 kept no record, so a job without one is held to what its tables show.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.config.settings import DestinationSettings, Settings
from icefeed.errors import ConfigError, IcefeedError
from icefeed.feed.schema.inferred import lasting_names
from icefeed.ledger.tables import FoundTables, Tables
from icefeed.schema.own_columns import VALIDITY
from icefeed.schema.types import walk
from icefeed.tables.marker import generation_suffix
from icefeed.tables.table import Table

_MERGED_BY_KEY = "icefeed.merged-by"


@dataclass(frozen=True)
class MergeColumn:
    """A key, or the column of `order_by`. The names of the fields are stored."""

    name: str
    """Its dotted name."""
    lasting_name: str | None
    """What it is known by even after a rename, or None if the table does not have it yet."""
    member: str
    """Its name in `<table>_deletes`, which a rename leaves as it is."""


@dataclass(frozen=True)
class MergedBy:
    """The settings of a merge that its stored rows rely on. The names of the fields are stored."""

    is_history: bool
    remembers_keys: bool
    keys: list[MergeColumn]
    order: MergeColumn | None


def record_merge(settings: Settings, tables: Tables) -> MergedBy:
    """Records that the job merges as the config says, and returns that record."""
    table = tables.destination
    records = _read_records(tables.ledger, table)
    # A job that was given a new name must still find the deletes from before a column's rename.
    earlier = [records[settings.job]] if settings.job in records else list(records.values())
    merge = _configured(settings.destination, table, earlier)
    if merge != records.get(settings.job):
        text = json.dumps(asdict(merge), separators=(",", ":"))
        tables.ledger.set_properties({_key_prefix(table) + settings.job: text})
    return merge


def check_merge_config(settings: Settings, tables: Tables | FoundTables) -> None:
    """Raises if loading with this config would overwrite distinct rows, or forget deletes."""
    table = tables.destination
    if not (table and tables.ledger):
        return
    old = _read_records(tables.ledger, table).get(settings.job)
    if old is None and settings.job in table.marked_jobs():
        old = _shown_by_tables(settings, table, tables.deletes)
    if old is None:
        return
    destination = settings.destination
    new = _configured(destination, table, [old])
    problem = _why_rows_do_not_fit(old, new) if table.has_rows() else None
    # An append compares no record with the deletes, and a snapshot alone says which keys exist.
    needs_deletes = destination.is_keyed and not destination.delete_missing
    if problem is None and needs_deletes and tables.deletes:
        change = _why_deletes_do_not_fit(old, new)
        if change and _holds_deletes(tables.deletes, table, destination):
            problem = f"{change}, so a late record could undo what {tables.deletes.name} remembers"
    if problem:
        raise ConfigError(
            f"The config does not fit how {table.name} was merged: {problem}. Run `icefeed "
            "rebuild`, which loads its files again with this config; or set the config back, or "
            "choose a new destination.table."
        )


def oldest_delete_micros(destination: DestinationSettings) -> int:
    """Returns the time before which deletes are forgotten: 0 if they are kept for ever."""
    if destination.keep_deletes_for_seconds is None:
        return 0
    return int((time.time() - destination.keep_deletes_for_seconds) * 1e6)


def _why_rows_do_not_fit(old: MergedBy, new: MergedBy) -> str | None:
    if old.is_history and not new.is_history:
        return "it is a history with several rows for a key, and destination.mode is not `history`"
    if new.keys and not _names(old.keys) <= _names(new.keys):
        return f"{_describe_keys(old, new)}, so rows that differ could overwrite each other"
    return None


def _why_deletes_do_not_fit(old: MergedBy, new: MergedBy) -> str | None:
    if not old.remembers_keys:
        return None
    if old.is_history != new.is_history:
        return "destination.mode has changed"
    if not new.remembers_keys:
        return "the config no longer has deletes that remove rows"
    if _names(old.keys) != _names(new.keys):
        return _describe_keys(old, new)
    if old.order and not (new.order and new.order.name == old.order.name):
        return f"destination.order_by was {old.order.name}"
    return None


def _describe_keys(old: MergedBy, new: MergedBy) -> str:
    before = ", ".join(key.name for key in old.keys)
    after = ", ".join(key.name for key in new.keys)
    return f"destination.keys was [{before}] and is [{after}]"


def _names(columns: Sequence[MergeColumn]) -> set[str]:
    return {column.name for column in columns}


def _holds_deletes(deletes: Table, table: Table, destination: DestinationSettings) -> bool:
    """Whether a row of `<table>_deletes` still counts: since the last rebuild, and not expired."""
    columns = deletes.info().schema.by_name
    order = columns.get(f"order_by{generation_suffix(table.properties())}")
    if order is None:
        return False
    for page in deletes.scan([columns["deleted_at"], order], {}):
        oldest = pa.scalar(oldest_delete_micros(destination), page["deleted_at"].type)
        # A truncation has no time, and never expires.
        is_kept = pc.field("deleted_at").is_null() | (pc.field("deleted_at") >= oldest)
        kept = page.filter(is_kept)
        if kept[order.name].null_count < len(kept):
            return True
    return False


def _shown_by_tables(settings: Settings, table: Table, deletes: Table | None) -> MergedBy:
    """Returns how the job has merged, as far as its tables show. The rest is as configured."""
    merge = replace(_configured(settings.destination, table, []), remembers_keys=False)
    if deletes and (members := _members_of_last_delete(deletes, table, settings.job)):
        key_members, order_member = members
        # A member that names no column is of one that has been renamed since.
        paths = ([field.name for field in path] for path in walk(table.info().schema))
        column_by_member = {
            "_".join(path): MergeColumn(".".join(path), None, "_".join(path)) for path in paths
        }
        merge = replace(merge, remembers_keys=True)
        if column_by_member.keys() >= set(key_members):
            merge = replace(merge, keys=[column_by_member[member] for member in key_members])
        if order_member in column_by_member:
            merge = replace(merge, order=column_by_member[order_member])
    return replace(merge, is_history=_is_history(table, merge))


def _members_of_last_delete(deletes: Table, table: Table, job: str) -> tuple[list[str], str] | None:
    """Returns the members that the job's last row in `<table>_deletes` fills: keys, and order."""
    suffix = generation_suffix(table.properties())
    columns = deletes.info().schema.by_name
    names = ("batch", f"key{suffix}", f"order_by{suffix}")
    if not columns.keys() >= set(names):
        return None
    rows = []
    for page in deletes.scan([columns[name] for name in names], {"job": [job]}):
        of_keys = page.drop_null().rename_columns(["batch", "key", "order"])
        rows += of_keys.sort_by([("batch", "descending")])[:1].to_pylist()
    if not rows:
        return None
    last = max(rows, key=lambda row: row["batch"])
    keys = [member for member, value in last["key"].items() if value is not None]
    orders = [member for member, value in last["order"].items() if value is not None]
    return (keys, orders[0]) if orders else None


def _is_history(table: Table, merge: MergedBy) -> bool:
    """Whether the table is a history. Files may bring its columns too, but no second version."""
    schema = table.info().schema
    if not schema.by_name.keys() >= set(VALIDITY):
        return False
    keys = [field for key in merge.keys if (field := schema.find(key.name))]
    if merge.is_history or not keys:
        return merge.is_history
    counts = table.count_by(keys, {}).drop_null().columns[-1]
    return bool(pc.greater(counts, 1).combine_chunks().true_count)


def _configured(
    destination: DestinationSettings, table: Table, earlier: Sequence[MergedBy]
) -> MergedBy:
    """Returns the config's merge. The columns of an `earlier` one keep their members."""
    schema = table.info().schema
    lasting = lasting_names(table)

    def column(name: str) -> MergeColumn:
        path = tuple(field.name for field in schema.path_to(name) or ())
        if not path:
            return MergeColumn(name, None, name)
        return MergeColumn(".".join(path), json.dumps(lasting.get(path, path)), "_".join(path))

    keys = [column(key) for key in destination.keys]
    order = column(destination.order_by) if destination.order_by else None
    for merge in earlier:
        if _names(merge.keys) == _names(keys):
            members = {key.name: key.member for key in merge.keys}
            keys = [replace(key, member=members[key.name]) for key in keys]
        if order and merge.order and merge.order.name == order.name:
            order = replace(order, member=merge.order.member)
    remembers_keys = destination.remembers_keys and order is not None
    return MergedBy(destination.mode == "history", remembers_keys, keys, order)


def _read_records(ledger: Table, table: Table) -> dict[str, MergedBy]:
    """Returns each job's record, with the names that its columns have now."""
    prefix = _key_prefix(table)
    texts = {key: text for key, text in ledger.properties().items() if key.startswith(prefix)}
    names = {json.dumps(lasting): ".".join(path) for path, lasting in lasting_names(table).items()}

    def column(fields: dict[str, str]) -> MergeColumn:
        name = names.get(fields["lasting_name"], fields["name"])
        return MergeColumn(name, fields["lasting_name"], fields["member"])

    records = {}
    for key, text in texts.items():
        try:
            fields = json.loads(text)
            records[key.removeprefix(prefix)] = MergedBy(
                is_history=fields["is_history"],
                remembers_keys=fields["remembers_keys"],
                keys=[column(each) for each in fields["keys"]],
                order=column(fields["order"]) if fields["order"] else None,
            )
        except (ValueError, TypeError, KeyError) as error:
            raise IcefeedError(
                f"The property {key} of {ledger.name} was edited and cannot be read. Restore it "
                "from the table's previous metadata file, or remove it."
            ) from error
    return records


def _key_prefix(table: Table) -> str:
    """Returns what precedes a job's name in the key of its record."""
    return f"{_MERGED_BY_KEY}{generation_suffix(table.properties())}."
