"""A batch's records as changes to a history, which has a row for each version of a key.

For each of the batch's keys, all that is known of it is laid out in time: the stored versions'
starts and ends, the times of earlier records, and the new records. The versions are then cut from
that anew, so it makes no difference when a record comes.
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
"""A stored version that a late record has made part of another."""
_TIME = "'yyyyMMddHHmmssSSSSSS"
_EXACT = f"map('timestampFormat', {_TIME}Z', 'timestampNTZFormat', {_TIME}')"


@dataclass(frozen=True)
class HistoryQuery:
    """The parts of one query. A row of null stands for a delete."""

    view: str
    columns: Struct
    target: str
    merge_key: MergeKey
    settings: Settings
    from_path: Collection[str]

    def changes(self, earlier: str | None) -> str:
        """The versions that are new or other than stored. `earlier` is `remembered_query`."""
        is_snapshot, order = self.settings.destination.delete_missing, self.merge_key.order[0].name
        # A snapshot that repeats a row must not have it written again.
        idle = {field.name for field in STAMPS} - {order} | ({order} if is_snapshot else set())
        compared = [field for field in self.columns.fields if field.name not in idle]
        values = (
            f"coalesce(v.last, coalesce(v.row, s.row).{quoted(order)}) AS {quoted(order)}"
            if field.name == order and len(self.merge_key.order) == 1 and not is_snapshot
            else f"coalesce(v.row, s.row).{quoted(field.name)} AS {quoted(field.name)}"
            for field in self.columns.fields
        )
        has_moved = (
            "" if is_snapshot or len(self.merge_key.order) > 1 else "OR NOT v.last <=> s.seen"
        )
        new, old = _values("v.row", compared), _values("s.row", compared)
        return f"""
            SELECT {", ".join(values)}, IF(v.row IS NULL, s.since, v.since) AS {VALID_FROM},
                v.until AS {VALID_TO}, v.row IS NULL AS {VANISHES}
            FROM ({self._versions(earlier)}) v FULL JOIN ({self._stored}) s
                ON {self._same("v", "s")} AND v.since <=> s.since
            WHERE NOT (v.until <=> s.until AND {new} <=> {old}) {has_moved}"""

    def closed(self, absent: str, time: str) -> str:
        """The current versions among the `absent` rows, ended no sooner than they began."""
        names = ", ".join(quoted(field.name) for field in self.columns.fields)
        return f"""SELECT {names}, {VALID_FROM}, greatest({time}, {VALID_FROM}), false
            FROM ({absent}) WHERE {VALID_TO} IS NULL"""

    def _versions(self, earlier: str | None) -> str:
        keys = self._keys
        tracked = _values("row", self._tracked)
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
        """Of several at one time, that of the highest rank counts."""
        keys, stored, merge_key = self._keys, f"({self._stored}) s", self.merge_key
        own, time = f"{self.view} t", merge_key.order_column("t")
        events = [
            f"SELECT {keys}, since AS at, -1L AS rank, row FROM {stored}",
            f"SELECT {keys}, until, -3L, NULL FROM {stored} WHERE until IS NOT NULL",
        ]
        if self.settings.destination.delete_missing:  # What a snapshot has is current.
            own += f""" LEFT JOIN (
                SELECT {self._aliased}, max(coalesce({VALID_TO}, {VALID_FROM})) AS latest
                FROM {self.target} t GROUP BY {", ".join(merge_key.key_columns("t"))}
            ) s ON {" AND ".join(f"s.k{i} = {key}" for i, key in enumerate(merge_key.key_columns("t")))}"""
            time = f"greatest({time}, s.latest)"
        else:
            events.append(f"SELECT {keys}, seen, -2L, row FROM {stored} WHERE {_within('seen')}")
        if earlier:  # A record inside a version agreed with it, and one outside was a delete.
            times = (
                f"SELECT {self._aliased}, {DELETED_AS_OF} AS at FROM ({earlier}) t {self._of_batch}"
            )
            events.append(f"""SELECT m.*, -2L, s.row FROM ({times}) m
                LEFT JOIN {stored} ON {self._same("m", "s")} AND {_within("m.at")}""")
        row = f"IF({IS_DELETE}, NULL, {self._row})"
        return " UNION ALL ".join(
            [*events, f"SELECT {self._aliased}, {time}, {POSITION}, {row} FROM {own}"]
        )

    @property
    def _tracked(self) -> list[Field]:
        """The columns whose change makes a version."""
        to = self.settings.destination
        if named := [field for name in to.track if (field := self.columns.find(name))]:
            return named
        apart = {field.name for field in (*self.merge_key.keys, *own_columns(self.settings))}
        if len(self.merge_key.order) == 1:
            apart.add(self.merge_key.order[0].name)
        for name in (*to.untracked, *self.from_path):
            if field := self.columns.find(name):
                apart.add(field.name)
        return [field for field in self.columns.fields if field.name not in apart]

    @property
    def _stored(self) -> str:
        """Without those that ended as they began, which hold no time."""
        return f"""SELECT {self._aliased}, t.{VALID_FROM} AS since, t.{VALID_TO} AS until,
                {self.merge_key.order_column("t")} AS seen, {self._row} AS row
            FROM {self.target} t {self._of_batch}
            WHERE (t.{VALID_FROM} = t.{VALID_TO}) IS NOT TRUE"""

    @property
    def _of_batch(self) -> str:
        return f"LEFT SEMI JOIN {self.view} b ON {self.merge_key.same_key('t', 'b')}"

    @property
    def _row(self) -> str:
        return f"struct({', '.join(f't.{quoted(field.name)}' for field in self.columns.fields)})"

    @property
    def _keys(self) -> str:
        return ", ".join(f"k{index}" for index in range(len(self.merge_key.keys)))

    @property
    def _aliased(self) -> str:
        return ", ".join(
            f"{key} AS k{index}" for index, key in enumerate(self.merge_key.key_columns("t"))
        )

    def _same(self, left: str, right: str) -> str:
        return " AND ".join(f"{left}.k{i} = {right}.k{i}" for i in range(len(self.merge_key.keys)))


def _within(time: str) -> str:
    return (
        f"coalesce({time} >= s.since, {time} IS NOT NULL) AND (s.until IS NULL OR {time} < s.until)"
    )


def _values(row: str, fields: list[Field]) -> str:
    """What can be compared, which a map cannot. Its order of keys does not count."""
    members = ["1"]
    for field in fields:
        value = f"{row}.{quoted(field.name)}"
        has_map = any(isinstance(path[-1].type, Map) for path in walk(Struct((field,))))
        if isinstance(field.type, Map):
            entries = f"transform(map_entries({value}), e -> to_json(e, {_EXACT}))"
            members.append(f"array_sort({entries})")
        else:
            members.append(f"to_json(struct({value}), {_EXACT})" if has_map else value)
    return f"IF({row} IS NULL, NULL, struct({', '.join(members)}))"
