"""Turns a batch's records into changes to a history, which has a row for each key's version.

For each of the batch's keys, all that is known of it is laid out in time: the stored versions'
starts and ends, the times of earlier records, and the new records. The versions are then cut from
that again, so it makes no difference when a record comes.
"""

from collections.abc import Collection
from dataclasses import dataclass

from icefeed.config.settings import Settings
from icefeed.engines.spark.sql.deletes import DELETED_AS_OF, MergeKey
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import IS_DELETE
from icefeed.feed.schema.fields import own_columns
from icefeed.schema.own_columns import STAMPS, VALID_FROM, VALID_TO
from icefeed.schema.types import Field, Map, Struct, walk
from icefeed.worker.positions import POSITION

VANISHES = "_icefeed_vanishes"
"""The column that flags a stored version which a late record has made part of another."""
_TIME = "'yyyyMMddHHmmssSSSSSS"
# The options with which to_json keeps all the digits of a time.
_EXACT = f"map('timestampFormat', {_TIME}Z', 'timestampNTZFormat', {_TIME}')"


@dataclass(frozen=True)
class HistoryQuery:
    """Builds the query for a batch's changes to a history. In it, a null `row` is a delete.

    `view` has the batch's records, with these `columns`, and `target` is the table's SQL name.
    """

    view: str
    columns: Struct
    target: str
    merge_key: MergeKey
    settings: Settings
    from_path: Collection[str]

    def changes(self, earlier: str | None) -> str:
        """Returns a query for the versions that are new, or differ from those that are stored.

        `earlier` is the query from `deletes.remembered_query`.
        """
        is_snapshot = self.settings.destination.delete_missing
        order = self.merge_key.order[0].name
        ignored = {field.name for field in STAMPS} - {order}
        if is_snapshot:  # A snapshot that repeats a row must not have it written again.
            ignored.add(order)
        compared = [field for field in self.columns.fields if field.name not in ignored]
        # A version's order column holds the time of the last record that agreed with it.
        keeps_last_time = len(self.merge_key.order) == 1 and not is_snapshot
        values = []
        for field in self.columns.fields:
            value = f"coalesce(v.row, s.row).{quoted(field.name)}"
            if field.name == order and keeps_last_time:
                value = f"coalesce(v.last, {value})"
            values.append(f"{value} AS {quoted(field.name)}")
        has_moved = "OR NOT v.last <=> s.seen" if keeps_last_time else ""
        new, old = _comparable("v.row", compared), _comparable("s.row", compared)
        return f"""
            SELECT {", ".join(values)}, IF(v.row IS NULL, s.since, v.since) AS {VALID_FROM},
                v.until AS {VALID_TO}, v.row IS NULL AS {VANISHES}
            FROM ({self._versions(earlier)}) v FULL JOIN ({self._stored}) s
                ON {self._same_key("v", "s")} AND v.since <=> s.since
            WHERE NOT (v.until <=> s.until AND {new} <=> {old}) {has_moved}"""

    def closed(self, absent: str, time: str) -> str:
        """Returns a query that ends the current versions among the `absent` rows at this time.

        None ends sooner than it began.
        """
        names = ", ".join(quoted(field.name) for field in self.columns.fields)
        return f"""SELECT {names}, {VALID_FROM}, greatest({time}, {VALID_FROM}), false
            FROM ({absent}) WHERE {VALID_TO} IS NULL"""

    def _versions(self, earlier: str | None) -> str:
        """Returns a query for all the versions of the batch's keys, each with its span of time."""
        keys = self._keys
        tracked = _comparable("row", self._tracked)
        in_time = f"OVER (PARTITION BY {keys} ORDER BY at)"
        moments = f"""SELECT {keys}, at, max_by(row, rank) AS row, max(rank) AS rank
            FROM ({self._events(earlier)}) GROUP BY {keys}, at"""
        # Two stored versions stay two, though what told them apart is no longer tracked.
        is_stored_start = f"rank = -1 AND coalesce(lag(rank) {in_time} < 0, false)"
        marked = f"""SELECT *, row_number() {in_time} AS n,
                NOT {tracked} <=> lag({tracked}) {in_time} OR ({is_stored_start}) AS starts
            FROM ({moments})"""
        numbered = f"SELECT *, sum(int(starts)) {in_time} AS version FROM ({marked})"
        spans = f"""SELECT {keys}, version, min_by(at, n) AS since, max(at) AS last,
            max_by(row, n) AS row FROM ({numbered}) GROUP BY {keys}, version"""
        until = f"lead(since) OVER (PARTITION BY {keys} ORDER BY version)"
        return f"SELECT * FROM (SELECT *, {until} AS until FROM ({spans})) WHERE row IS NOT NULL"

    def _events(self, earlier: str | None) -> str:
        """Returns a query for all that is known of the batch's keys: a `row` for each time `at`.

        Of several events at one time, that of the highest rank counts. A new record's rank is its
        position, and what is stored ranks below zero.
        """
        keys = self._keys
        merge_key = self.merge_key
        stored = f"({self._stored}) s"
        records = f"{self.view} t"
        time = merge_key.order_column("t")
        events = [
            f"SELECT {keys}, since AS at, -1L AS rank, row FROM {stored}",
            f"SELECT {keys}, until, -3L, NULL FROM {stored} WHERE until IS NOT NULL",
        ]
        if self.settings.destination.delete_missing:  # What a snapshot has is current.
            key_columns = merge_key.key_columns("t")
            same_key = " AND ".join(f"s.k{i} = {key}" for i, key in enumerate(key_columns))
            records += f""" LEFT JOIN (
                SELECT {self._aliased_keys}, max(coalesce({VALID_TO}, {VALID_FROM})) AS latest
                FROM {self.target} t GROUP BY {", ".join(key_columns)}
            ) s ON {same_key}"""
            time = f"greatest({time}, s.latest)"
        else:
            events.append(f"SELECT {keys}, seen, -2L, row FROM {stored} WHERE {_within('seen')}")
        if earlier:  # A record inside a version agreed with it, and one outside was a delete.
            columns = f"{self._aliased_keys}, {DELETED_AS_OF} AS at"
            times = f"SELECT {columns} FROM ({earlier}) t {self._only_batch_keys}"
            events.append(f"""SELECT m.*, -2L, s.row FROM ({times}) m
                LEFT JOIN {stored} ON {self._same_key("m", "s")} AND {_within("m.at")}""")
        row = f"IF({IS_DELETE}, NULL, {self._row})"
        return " UNION ALL ".join(
            [*events, f"SELECT {self._aliased_keys}, {time}, {POSITION}, {row} FROM {records}"]
        )

    @property
    def _tracked(self) -> list[Field]:
        """The columns whose change makes a version."""
        destination = self.settings.destination
        named = [field for name in destination.track if (field := self.columns.find(name))]
        if named:
            return named
        untracked = {field.name for field in (*self.merge_key.keys, *own_columns(self.settings))}
        if len(self.merge_key.order) == 1:
            untracked.add(self.merge_key.order[0].name)
        for name in (*destination.untracked, *self.from_path):
            if field := self.columns.find(name):
                untracked.add(field.name)
        return [field for field in self.columns.fields if field.name not in untracked]

    @property
    def _stored(self) -> str:
        """A query for the stored versions of the batch's keys, except any that last no time."""
        return f"""SELECT {self._aliased_keys}, t.{VALID_FROM} AS since, t.{VALID_TO} AS until,
                {self.merge_key.order_column("t")} AS seen, {self._row} AS row
            FROM {self.target} t {self._only_batch_keys}
            WHERE (t.{VALID_FROM} = t.{VALID_TO}) IS NOT TRUE"""

    @property
    def _only_batch_keys(self) -> str:
        return f"LEFT SEMI JOIN {self.view} b ON {self.merge_key.same_key('t', 'b')}"

    @property
    def _row(self) -> str:
        return f"struct({', '.join(f't.{quoted(field.name)}' for field in self.columns.fields)})"

    @property
    def _keys(self) -> str:
        return ", ".join(f"k{index}" for index in range(len(self.merge_key.keys)))

    @property
    def _aliased_keys(self) -> str:
        return ", ".join(
            f"{key} AS k{index}" for index, key in enumerate(self.merge_key.key_columns("t"))
        )

    def _same_key(self, left: str, right: str) -> str:
        return " AND ".join(f"{left}.k{i} = {right}.k{i}" for i in range(len(self.merge_key.keys)))


def _within(time: str) -> str:
    """Returns a condition: that this time falls within the stored version `s`."""
    return (
        f"coalesce({time} >= s.since, {time} IS NOT NULL) AND (s.until IS NULL OR {time} < s.until)"
    )


def _comparable(row: str, fields: list[Field]) -> str:
    """Returns SQL for these fields of a row, in a form that can be compared.

    Spark cannot compare maps, so they become JSON. The order of a map's keys does not count.
    """
    members = ["1"]
    for field in fields:
        value = f"{row}.{quoted(field.name)}"
        has_map = any(isinstance(path[-1].type, Map) for path in walk(Struct((field,))))
        if isinstance(field.type, Map):
            entries = f"transform(map_entries({value}), e -> to_json(e, {_EXACT}))"
            members.append(f"array_sort({entries})")
        elif has_map:
            members.append(f"to_json(struct({value}), {_EXACT})")
        else:
            members.append(value)
    return f"IF({row} IS NULL, NULL, struct({', '.join(members)}))"
