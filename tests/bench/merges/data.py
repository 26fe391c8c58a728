"""The merges that are measured: a table's rows, the batch, and the rows that must result."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow.parquet as pq

from tests.bench.speed.data import Data, Digest, Files, connect

# A row follows from its number `i` and its `version`. A stored row has version 0.
_VALUES = """
    make_timestamptz(1767571200000000 + i * 1000 + version * 86400000000) AS event_time,
    draw(i + version, 2, 500000) AS customer_id,
    'user' || draw(i + version, 2, 500000) || '@example.com' AS email,
    pick(i + version, 3, ['DE', 'US', 'FR', 'JP', 'BR', 'IN']) AS country,
    (draw(i + version, 6, 500000) / 100)::DECIMAL(12, 2) AS amount,
    pick(i + version, 10, ['Leave it at the door', 'Ring twice, then wait', NULL]) AS note
"""
_NUMBER_KEY = "i AS id"
_UPSERT = {"mode": "upsert", "keys": ["id"], "order_by": "event_time"}
_STORED_FILES = 5

_DEBEZIUM_ROW = [
    {"type": "int64", "optional": False, "field": "id"},
    {"type": "string", "name": "io.debezium.time.ZonedTimestamp", "field": "event_time"},
    {"type": "int64", "field": "customer_id"},
    {"type": "string", "field": "email"},
    {"type": "string", "field": "country"},
    {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": "2", "connect.decimal.precision": "12"},
        "field": "amount",
    },
    {"type": "string", "field": "note"},
]
_DEBEZIUM_SOURCE = {
    "string": ("version", "connector", "name", "snapshot", "db", "sequence", "schema", "table"),
    "int64": ("ts_ms", "txId", "lsn", "xmin"),
}
_DEBEZIUM_PAYLOAD = """{
    before: NULL,
    after: {
      id: id, event_time: strftime(event_time, '%Y-%m-%dT%H:%M:%S.%fZ'), customer_id: customer_id,
      email: email, country: country,
      amount: to_base64(unhex(printf('%08x', (amount * 100)::BIGINT))), note: note
    },
    source: {
      version: '3.7.1.Final', connector: 'postgresql', name: 'shop', ts_ms: epoch_ms(event_time),
      snapshot: 'false', db: 'shop', sequence: printf('["%d","%d"]', lsn - 1, lsn),
      schema: 'public', "table": 'orders', txId: lsn // 10, lsn: lsn, xmin: NULL
    },
    op: CASE WHEN lsn < 86400000 THEN 'c' ELSE 'u' END, ts_ms: epoch_ms(event_time) + 5
}"""


@dataclass(frozen=True)
class Merge:
    """A batch, and the table that it goes into."""

    name: str
    """Of the stored table. Merges with the same name start from the same one."""
    stored: Files | None
    batch: Files
    result: str
    """A query of the rows that the table must have afterwards."""
    destination: dict = field(default_factory=_UPSERT.copy)
    changes: str | None = None
    """The value of `source.changes`."""
    is_one_file_a_batch: bool = False
    is_appended: bool = False
    """Whether an append loads the stored rows, which is quicker than a merge."""
    first_checked_id: int | None = None
    """If set, the rows before this one are only counted, since the batch does not touch them."""

    @cached_property
    def columns(self):
        return connect().sql(self.result).columns

    @cached_property
    def digest(self):
        if self.first_checked_id is None:
            return Digest.of(self.result)
        return Digest.of(f"FROM ({self.result}) WHERE id >= {self.first_checked_id}")


class MergeData(Data):
    """Makes the files of each merge. All numbers of rows are multiplied by `scale`."""

    def __init__(self, folder, scale):
        super().__init__(folder)
        self._scale = scale

    def upsert(self):
        return self._scattered("upsert", _NUMBER_KEY, ["id"])

    def text_keys(self):
        return self._scattered("text", "md5(i::VARCHAR)::UUID::VARCHAR AS id", ["id"])

    def two_keys(self):
        return self._scattered("two", "i // 4 AS id, (i % 4)::INT AS line", ["id", "line"])

    def partial(self):
        plain = self.upsert()
        nulls = "NULL::VARCHAR AS email, NULL::VARCHAR AS country"
        batch = self._written("partial", [f"SELECT * REPLACE ({nulls}) FROM ({plain.batch.query})"])
        values = (f"coalesce(b.{name}, s.{name}) AS {name}" for name in plain.columns)
        result = (
            f"SELECT {', '.join(values)} "
            f"FROM ({plain.stored.query}) s FULL JOIN ({batch.query}) b ON s.id = b.id"
        )
        return replace(plain, batch=batch, result=result, destination=_UPSERT | {"partial": True})

    def history(self):
        plain = self.upsert()
        result = f"""
            SELECT s.*, s.event_time AS _valid_from, b.event_time AS _valid_to
            FROM ({plain.stored.query}) s LEFT JOIN ({plain.batch.query}) b USING (id)
            UNION ALL SELECT *, event_time, NULL FROM ({plain.batch.query})
        """
        destination = _UPSERT | {"mode": "history"}
        return replace(plain, name="history", result=result, destination=destination)

    def recent_keys(self, stored_rows, batches):
        """Returns batches of 100 rows: half change one of the latest rows, and half are new."""
        stored = self._stored(f"rising-{stored_rows}", stored_rows)
        end = self._scaled(stored_rows)
        recent = self._scaled(100_000)
        batch = self._small(f"recent-{stored_rows}", batches, 100, end - recent, end)
        result = _upserted(stored, batch, ["id"])
        name = stored.folder.name
        return Merge(name, stored, batch, result, is_appended=True, first_checked_id=end - recent)

    def large_batch(self):
        """Returns 20 million rows, which replace all 5 million of the table."""
        rows = _rows(_NUMBER_KEY, "SELECT range AS i, 1 AS version FROM range({}, {})")
        batch = self._in_parts("large-batch", rows, self._scaled(20_000_000), 20)
        return replace(self.upsert(), batch=batch, result=batch.query)

    def one_key(self):
        plain = self.upsert()
        rows = _rows(_NUMBER_KEY, "SELECT 7::BIGINT AS i, range + 1 AS version FROM range({}, {})")
        batch = self._in_parts("one-key", rows, self._scaled(1_000_000), 1)
        return replace(plain, batch=batch, result=_upserted(plain.stored, batch, ["id"]))

    def small_merges(self):
        """Returns 1,000 files of 20 rows: half change any row of the table, and half are new."""
        stored = self._stored("few", 100_000)
        batches = 10 * self._scaled(100)
        batch = self._small("small-merges", batches, 20, 0, self._scaled(100_000))
        result = _upserted(stored, batch, ["id"])
        return Merge("few", stored, batch, result, is_one_file_a_batch=True)

    def debezium(self):
        """Returns events for a new table, each with its schema. One in five is an update."""
        count = self._scaled(300_000)
        keys = count * 4 // 5
        numbers = f"SELECT range % {keys} AS i, range // {keys} AS version FROM range({{}}, {{}})"
        rows = _rows(_NUMBER_KEY, numbers)
        start = f'{{"schema":{json.dumps(_debezium_schema(), separators=(",", ":"))},"payload":'

        def fill(folder):
            for number, part in enumerate(_parts(rows, count, 30)):
                logged = f"SELECT *, epoch_ms(event_time) - 1767571199000 AS lsn FROM ({part})"
                payloads = connect().sql(f"SELECT to_json({_DEBEZIUM_PAYLOAD}) FROM ({logged})")
                lines = (f"{start}{payload}}}\n" for (payload,) in payloads.fetchall())
                (folder / f"{number:02}.json").write_text("".join(lines))

        batch = Files(self._made("debezium", fill), "json", rows.format(0, count))
        result = _latest(batch, ["id"])
        return Merge("debezium", None, batch, result, {"keys": ["id"]}, changes="debezium")

    def restored(self, name, load):
        """Returns a folder with a fresh copy of the named table.

        The first time, `load(folder, save)` makes the table, and calls `save` once it is there.
        The folder is always the same, since an Iceberg table knows its own path.
        """
        place = self._folder / "table"

        def fill(folder):
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir()
            load(place, lambda: _copy_table(place, folder))

        saved = self._made(f"table-{name}", fill)
        shutil.rmtree(place, ignore_errors=True)
        _copy_table(saved, place)
        return place

    def _scattered(self, name, key, keys):
        """Returns 200,000 rows for 5 million, in no order. Nine in ten replace a stored row."""
        stored = self._stored(name, 5_000_000, key)
        end = self._scaled(5_000_000)
        count = self._scaled(200_000)
        step = end // count
        numbers = f"""
            SELECT CASE WHEN draw(n, 70, 10) = 0 THEN {end} + n
                        ELSE n * {step} + draw(n, 71, {step}) END AS i, 1 AS version
            FROM range({count}) numbers(n) ORDER BY hash(n)
        """
        batch = self._written(f"{name}-batch", [_rows(key, numbers)])
        return Merge(name, stored, batch, _upserted(stored, batch, keys), _UPSERT | {"keys": keys})

    def _stored(self, name, count, key=_NUMBER_KEY):
        rows = _rows(key, "SELECT range AS i, 0 AS version FROM range({}, {})")
        file_count = max(count // 1_000_000, _STORED_FILES)
        return self._in_parts(f"{name}-stored", rows, self._scaled(count), file_count)

    def _small(self, name, batches, rows, first_changed, end):
        """Returns a file for each batch. Every other row changes a stored one, up to `end`."""
        numbers = f"""
            SELECT CASE WHEN n % 2 = 0 THEN {end} + n
                        ELSE {first_changed} + draw(n, 72, {end - first_changed}) END AS i,
                   n + 1 AS version
            FROM range({batches * rows}) numbers(n)
        """
        query = _rows(_NUMBER_KEY, numbers)

        def fill(folder):
            table = connect().sql(query).to_arrow_table()
            for number in range(batches):
                pq.write_table(
                    table.slice(number * rows, rows), folder / f"{name}-{number:04}.parquet"
                )

        return Files(self._made(name, fill), "parquet", query)

    def _in_parts(self, name, rows, count, file_count):
        files = self._written(name, _parts(rows, count, file_count))
        return replace(files, query=rows.format(0, count))

    def _written(self, name, queries):
        """Returns a Parquet file for each query."""

        def fill(folder):
            for number, query in enumerate(queries):
                connect().execute(f"COPY ({query}) TO '{folder}/{name}-{number:02}.parquet'")

        return Files(self._made(name, fill), "parquet", " UNION ALL ".join(queries))

    def _scaled(self, count):
        return max(round(count * self._scale), 1)


def _rows(key, numbers):
    return f"SELECT {key}, {_VALUES} FROM ({numbers})"


def _parts(rows, count, part_count):
    """Returns queries of equal parts, given one with gaps for the start and end of its range."""
    return [
        rows.format(count * part // part_count, count * (part + 1) // part_count)
        for part in range(part_count)
    ]


def _latest(files, keys):
    place = f"row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY event_time DESC)"
    return f"FROM ({files.query}) QUALIFY {place} = 1"


def _upserted(stored, batch, keys):
    kept = f"FROM ({stored.query}) ANTI JOIN ({batch.query}) USING ({', '.join(keys)})"
    return f"({kept}) UNION ALL ({_latest(batch, keys)})"


def _debezium_schema():
    def struct(name, fields):
        fields = [{"optional": True} | member for member in fields]
        return {"type": "struct", "fields": fields, "name": name}

    row = struct("shop.public.orders.Value", _DEBEZIUM_ROW)
    source = [
        {"type": type_, "field": name}
        for type_, names in _DEBEZIUM_SOURCE.items()
        for name in names
    ]
    envelope = [
        row | {"field": "before"},
        row | {"field": "after"},
        struct("io.debezium.connector.postgresql.Source", source) | {"field": "source"},
        {"type": "string", "field": "op"},
        {"type": "int64", "field": "ts_ms"},
    ]
    return struct("shop.public.orders.Envelope", envelope)


def _copy_table(source, target):
    """Links the Parquet files, which never change, and copies the others."""

    def copy(old, new):
        if old.endswith(".parquet"):
            os.link(old, new)
        else:
            shutil.copy2(old, new)

    ignore = shutil.ignore_patterns("processes", "landing")
    shutil.copytree(source, target, ignore=ignore, copy_function=copy, dirs_exist_ok=True)
