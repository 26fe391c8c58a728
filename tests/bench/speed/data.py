"""The benchmark's files, and a digest of the rows that they must give."""

import gzip
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, product
from pathlib import Path

import duckdb
import fastavro
import pyarrow as pa
import pyarrow.parquet as pq

# Every value follows from the row's number, so each run has the same files.
_HELPERS = """
    SET TimeZone = 'UTC';
    SET enable_progress_bar = false;
    CREATE MACRO draw(i, salt, n) AS (hash(i * 131 + salt) % n)::BIGINT;
    CREATE MACRO pick(i, salt, options) AS options[1 + draw(i, salt, len(options))];
"""
_MOMENT = "make_timestamptz(1767571200000000 + draw(i, 1, 7 * 86400000) * 1000)"
_EVENT = f"""
    i AS id, {_MOMENT} AS event_time,
    pick(i, 2, ['view', 'click', 'search', 'add_to_cart', 'purchase']) AS kind,
    md5((i // 8)::VARCHAR) AS session,
    {{
      id: draw(i, 3, 500000), email: 'user' || draw(i, 3, 500000) || '@example.com',
      country: pick(i, 4, ['DE', 'US', 'FR', 'JP', 'BR', 'IN']), premium: draw(i, 5, 4) = 0
    }} AS customer,
    {{
      url: 'https://shop.example.com/products/' || draw(i, 6, 20000),
      referrer: pick(i, 7, ['https://search.example.org/', 'https://mail.example.net/', NULL])
    }} AS page,
    {{os: pick(i, 8, ['Android', 'iOS', 'Linux']), width: 320 + draw(i, 9, 1600)::INT}} AS device,
    [
      {{
        sku: 'SKU-' || draw(i, 10 + n, 50000), quantity: 1 + draw(i, 20 + n, 5)::INT,
        price: draw(i, 30 + n, 50000) / 100
      }}
      FOR n IN range(draw(i, 40, 4))
    ] AS items,
    [pick(i, 50 + n, ['sale', 'new', 'mobile', 'beta']) FOR n IN range(draw(i, 60, 3))] AS tags,
    draw(i, 61, 600000) / 1000 AS seconds
"""
_ORDER = f"""
    i AS id, {_MOMENT} AS event_time, draw(i, 2, 500000) AS customer_id,
    'user' || draw(i, 2, 500000) || '@example.com' AS email,
    pick(i, 3, ['DE', 'US', 'FR', 'JP', 'BR', 'IN']) AS country,
    'SKU-' || draw(i, 4, 50000) AS sku, 1 + draw(i, 5, 5)::INT AS quantity,
    (draw(i, 6, 500000) / 100)::DECIMAL(12, 2) AS amount, draw(i, 7, 50000) / 1000 AS weight,
    draw(i, 8, 4) = 0 AS gift, DATE '2026-01-05' + draw(i, 9, 30)::INT AS due,
    pick(i, 10, ['Leave it at the door', 'Ring twice, then wait', NULL]) AS note
"""
_WITH_PATHS = (
    "* EXCLUDE (customer), customer.id AS customer_id, customer.email, customer.country, "
    "customer.premium"
)
_TIME_FORMAT = "'%Y-%m-%dT%H:%M:%S.%gZ'"
_COPY_OPTIONS = {"json": "FORMAT json", "csv": "FORMAT csv, HEADER", "parquet": "FORMAT parquet"}
_BAD_EVERY = 10_000
_DAMAGES = (
    lambda line: line[: len(line) // 2],
    lambda line: line.replace(b'"width":', b'"width":"wide","was":'),
    lambda line: line.replace(b'"event_time":"', b'"event_time":"about '),
)


def connect():
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    return connection.execute(_HELPERS)


@dataclass(frozen=True)
class Digest:
    """Of every value of every row, ids included, in any order."""

    rows: int
    hashes: int

    @classmethod
    def of(cls, query, connection=None):
        totals = f"SELECT count(*), sum(hash(t)) FROM ({query}) t"
        return cls(*(connection or connect()).execute(totals).fetchone())

    @classmethod
    def of_parquet(cls, paths):
        return cls.of(f"FROM read_parquet({list(map(str, paths))}, hive_partitioning = false)")

    def __mul__(self, times):
        return Digest(self.rows * times, self.hashes * times)


@dataclass(frozen=True)
class Files:
    folder: Path
    format: str
    query: str
    copies: int = 1
    bad_ids: range = range(0)
    options: tuple = ()
    """Fields by name, with what icefeed's config says of them beyond their type."""

    @cached_property
    def digest(self):
        return Digest.of(self.query) * self.copies

    @cached_property
    def columns(self):
        relation = connect().sql(self.query)
        return dict(zip(relation.columns, relation.types, strict=True))

    @property
    def paths(self):
        return sorted(self.folder.iterdir())

    def __str__(self):
        size = sum(path.stat().st_size for path in self.paths)
        return f"{len(self.paths):,} files, {size / 1e6:,.1f} MB, {self.digest.rows:,} rows"


class Data:
    """Each set is made when it is first asked for, unless `folder` has it already."""

    def __init__(self, folder):
        self._folder = folder

    def events(self):
        return self._generated("events", "json", _EVENT, 40, 52_000)

    def some_events(self, count, rows):
        return self._generated(f"events-{count}-of-{rows}", "json", _EVENT, count, rows)

    def orders(self):
        return self._generated("orders", "csv", _ORDER, 80, 100_000)

    def small(self, count, rows=20):
        def fill(folder):
            lines = (
                line for path in self.events().paths for line in path.read_bytes().splitlines(True)
            )
            for number in range(count):
                (folder / f"{number:05}.json").write_bytes(b"".join(islice(lines, rows)))

        return Files(self._made(f"small-{count}", fill), "json", _rows(_EVENT, 0, count * rows))

    def small_csv(self, count, rows=20):
        def fill(folder):
            texts = (path.read_bytes().splitlines(True) for path in self.orders().paths)
            header, *first = next(texts)
            lines = chain(first, (line for text in texts for line in text[1:]))
            for number in range(count):
                (folder / f"{number:05}.csv").write_bytes(header + b"".join(islice(lines, rows)))

        return Files(self._made(f"small-csv-{count}", fill), "csv", _rows(_ORDER, 0, count * rows))

    def gzipped(self):
        return self._edited("gzipped", partial(gzip.compress, compresslevel=6), ".gz")

    def undeclared(self):
        def add(text):
            text = text.replace(b',"kind":', b',"sdk":"4.2.1","attempt":1,"kind":')
            return text.replace(b',"premium":', b',"segment":"b","premium":')

        return self._edited("undeclared", add)

    def other_case(self):
        return self._edited("other-case", partial(re.sub, rb'"\w+":', lambda key: key[0].title()))

    def with_bad_rows(self):
        def damage(text):
            lines = text.splitlines()
            first_id = json.loads(lines[0])["id"]
            for index in range(-first_id % _BAD_EVERY, len(lines), _BAD_EVERY):
                lines[index] = _DAMAGES[(first_id + index) % len(_DAMAGES)](lines[index])
            return b"\n".join(lines) + b"\n"

        files = self._edited("bad-rows", damage)
        good = f"FROM ({files.query}) WHERE id % {_BAD_EVERY} != 0"
        return replace(files, query=good, bad_ids=range(0, files.digest.rows, _BAD_EVERY))

    def one_large(self):
        return self._repeated("large", "json", _EVENT, 200_000, 23)

    def with_paths(self):
        names = {"customer_id": "id", **{name: name for name in ("email", "country", "premium")}}
        options = tuple((name, {"from": f"customer.{key}"}) for name, key in names.items())
        return self._read_as(_WITH_PATHS, options)

    def with_a_map(self):
        as_map = "MAP {'os': device.os, 'width': device.width::VARCHAR}"
        return self._read_as(f"* REPLACE ({as_map} AS device)", ())

    def with_json(self):
        as_json = "* REPLACE (to_json(device)::VARCHAR AS device)"
        return self._read_as(as_json, (("device", {"type": "json"}),))

    def avro(self):
        """A quarter of the events four times over, since writing them takes long."""

        def fill(folder):
            for number in range(count):
                rows = connect().sql(_rows(_EVENT, number * each, each)).to_arrow_table()
                schema = _avro_type(pa.struct(rows.schema), "event")[1]
                with (path := folder / f"{number:02}-0.avro").open("wb") as file:
                    fastavro.writer(file, schema, rows.to_pylist(), "snappy", 64_000)
                for copy in range(1, 4):
                    os.link(path, folder / f"{number:02}-{copy}.avro")

        count, each = 10, 52_000
        return Files(self._made("avro", fill), "avro", _rows(_EVENT, 0, count * each), copies=4)

    def large_csv(self):
        return self._repeated("large-csv", "csv", _ORDER, 500_000, 34)

    def large_parquet(self):
        return self._repeated("large-parquet", "parquet", _EVENT, 700_000, 53)

    def parquet(self):
        return self._linked(self._generated("parquet", "parquet", _EVENT, 2, 700_000), 13)

    def _repeated(self, name, format_, columns, rows, copies):
        """One file that has the same rows many times over, since making them takes long."""

        def fill(folder):
            _copy(columns, 0, rows, format_, part := folder / "part")
            with (folder / f"large.{format_}").open("wb") as large:
                if format_ == "parquet":
                    table = pq.read_table(part)
                    pq.write_table(pa.concat_tables([table] * copies), large, 122_880)
                else:
                    large.write(text := part.read_bytes())
                    body = text.partition(b"\n")[2] if format_ == "csv" else text
                    large.writelines([body] * (copies - 1))
            part.unlink()

        return Files(self._made(name, fill), format_, _rows(columns, 0, rows), copies)

    def _read_as(self, columns, options):
        events = self.events()
        return replace(events, query=f"SELECT {columns} FROM ({events.query})", options=options)

    def tenfold(self):
        return self._linked(self.events(), 10)

    def _linked(self, files, copies):
        def fill(folder):
            for copy, path in product(range(copies), files.paths):
                os.link(path, folder / f"{copy}-{path.name}")

        folder = self._made(f"{files.folder.name}-{copies}-times", fill)
        return replace(files, folder=folder, copies=copies)

    def _generated(self, name, format_, columns, count, rows):
        def fill(folder):
            def write(number):
                _copy(columns, number * rows, rows, format_, folder / f"{number:02}.{format_}")

            _in_parallel(write, range(count))

        return Files(self._made(name, fill), format_, _rows(columns, 0, count * rows))

    def _edited(self, name, edit, suffix=""):
        events = self.events()

        def fill(folder):
            def write(path):
                (folder / (path.name + suffix)).write_bytes(edit(path.read_bytes()))

            _in_parallel(write, events.paths)

        return replace(events, folder=self._made(name, fill))

    def _made(self, name, fill):
        folder, draft = self._folder / name, self._folder / f"{name}.draft"
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            fill(draft)
            draft.rename(folder)
            os.sync()  # Or the disk would still be busy with it during the first run.
        return folder


def _rows(columns, start, count):
    return f"SELECT {columns} FROM range({start}, {start + count}) numbers(i)"


def _copy(columns, start, count, format_, path):
    as_text = f"* REPLACE (strftime(event_time, {_TIME_FORMAT}) AS event_time)"
    query = (
        f"SELECT {'*' if format_ == 'parquet' else as_text} FROM ({_rows(columns, start, count)})"
    )
    connect().execute(f"COPY ({query}) TO '{path}' ({_COPY_OPTIONS[format_]})")


def _avro_type(kind, name):
    if pa.types.is_struct(kind):
        fields = [{"name": f.name, "type": _avro_type(f.type, f.name)} for f in kind]
        return ["null", {"type": "record", "name": name, "fields": fields}]
    if pa.types.is_list(kind):
        return ["null", {"type": "array", "items": _avro_type(kind.value_type, name)}]
    if pa.types.is_timestamp(kind):
        return ["null", {"type": "long", "logicalType": "timestamp-micros"}]
    return ["null", {"int64": "long", "int32": "int", "bool": "boolean"}.get(str(kind), str(kind))]


def _in_parallel(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(function, items))
