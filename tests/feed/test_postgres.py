"""Three nights' exports of a real Postgres load with what `init` drafts, value for value."""

import json
import math
import re
from datetime import date, datetime, time
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import icefeed
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.long

TABLES = """
CREATE TABLE customers (
    id bigint, name text, zip text, is_active boolean, born date, joined timestamp,
    wakes_at time, token uuid, tags text[], settings jsonb, left_at timestamptz);
CREATE TABLE payments (
    id bigint, amount numeric(20,8), price numeric(12,2), rate numeric, ratio real,
    score double precision, paid_at timestamptz, took interval, receipt bytea, lines integer[],
    note text);
CREATE TABLE refunds (id bigint, amount numeric(12,2), reason text, on_day date);
CREATE TABLE countries (id text, name text);
CREATE TABLE codes (id text);
CREATE TABLE terms (id bigint, starts date, ends timestamptz);
"""
NOTES = r"""(ARRAY['plain', '', NULL, E'a\tb', E'two\nlines\r\n', 'C:\new\', 'say "hi", twice',
    ' padded ', 'NULL', 'Zoë 山田', '\.', '{not, an array'])"""
NIGHTS = {
    "2026-01-05": rf"""
        INSERT INTO customers
        SELECT n, {NOTES}[1 + n % 12], (10000 + n)::text, nullif(n % 3, 2) = 0,
            date '1950-01-01' + n * 53, timestamp '2025-03-30 01:00' + n * interval '61.5 seconds',
            time '06:00' + n * interval '1.5 seconds', md5(n::text)::uuid,
            CASE n % 3 WHEN 0 THEN '{{}}' WHEN 1 THEN ARRAY['a', {NOTES}[1 + n % 11]] END,
            (ARRAY['{{"a": [1, 2.50], "b": "x\ny"}}', '"just a string"', 'null', '7', NULL])
                [1 + n % 5]::jsonb,
            NULL
        FROM generate_series(1, 300) n;
        INSERT INTO payments
        SELECT n, 17934876136.64876512 + n * 0.00000137, n * 1.25, round(n / 8.0, n % 4), n / 7.0,
            n / 7.0::float8, timestamptz '2025-10-26 00:00Z' + n * interval '17.000001 seconds',
            n * interval '37 minutes' + (n % 3) * interval '1 month 2 days',
            CASE WHEN n % 9 > 0 THEN substr(decode(md5(n::text), 'hex'), 1, n % 5) END,
            CASE WHEN n % 7 > 0 THEN ARRAY[n, nullif(n % 4, 0)] END, {NOTES}[1 + n % 12]
        FROM generate_series(1, 500) n;
        INSERT INTO countries VALUES ('DE', 'Germany'), ('NO', 'Norway'), ('NA', 'Namibia');
        INSERT INTO codes VALUES ('a'), (''), (NULL);
        INSERT INTO terms VALUES (1, '2026-01-05', '2026-07-01Z'), (2, '1890-05-01', '1890-05-01Z');
    """,
    "2026-01-06": r"""
        UPDATE customers SET left_at = '2026-01-06 09:30:00.25+01' WHERE id % 50 = 0;
        UPDATE customers SET zip = '01067' WHERE id = 7;
        UPDATE customers SET zip = '' WHERE id = 8;
        DELETE FROM payments WHERE id % 100 = 0;
        INSERT INTO payments (id, amount, price, rate, ratio, score)
        VALUES (501, 999999999999.99999999, -0.01, 0.123456789012345678, 'NaN', '-Infinity'),
            (502, 0.00000001, 9999999999.99, 1, 1e-20, 1.7976931348623157e308);
        INSERT INTO refunds VALUES (1, 12.50, 'late', '2026-01-06'), (2, 7.00, '', NULL);
    """,
    "2026-01-07": r"""
        ALTER TABLE refunds ADD approved boolean;
        INSERT INTO refunds VALUES (3, 1234567890.12, E'tab\there', '2026-01-07', true);
        INSERT INTO countries VALUES ('XX', ''), ('YY', NULL);
        INSERT INTO terms VALUES (3, '0044-03-15 BC', NULL), (4, NULL, 'infinity');
    """,
}
COPY_OPTIONS = {
    "csv": "FORMAT csv, HEADER",
    "text": "FORMAT text, HEADER",
    "text without a header": "FORMAT text",
}
OF_TEXT = {
    ("customers", "7"),
    ("customers", "8"),
    ("payments", "501"),
    ("terms", "3"),
    ("terms", "4"),
}
REJECTED = {
    "csv": OF_TEXT,
    "text": OF_TEXT,
    "text without a header": OF_TEXT | {("refunds", "1"), ("refunds", "2"), ("refunds", "3")},
    "parquet": set(),
}
IN_DUCKDB = {
    "numeric": "{}::DECIMAL(38,18)",
    "jsonb": "{}::JSON",
    "bytea": "unhex({}[3:])",
    "text[]": "{}::JSON::VARCHAR[]",
    "integer[]": "{}::JSON::INTEGER[]",
}


def types_of(postgres, table):
    columns = postgres.rows(
        "SELECT attname, format_type(atttypid, atttypmod) AS type FROM pg_attribute "
        f"WHERE attrelid = '{table}'::regclass AND attnum > 0 ORDER BY attnum"
    )
    return {column["attname"]: column["type"] for column in columns}


def rows_as_text(postgres, table, types):
    """Each value as Postgres prints it, and an array also as JSON."""
    cells = [f"CASE WHEN {n} IS NOT NULL THEN format('%s', {n}) END AS {n}" for n in types]
    cells += [f"to_json({n})::text AS {n}_json" for n in types if types[n].endswith("[]")]
    return postgres.rows(f"SELECT {', '.join(cells)} FROM {table} ORDER BY id")


def write_parquet(path, types, rows):
    sources = {name: f"{name}_json" if types[name].endswith("[]") else name for name in types}
    texts = {name: pa.array([row[sources[name]] for row in rows], pa.string()) for name in types}
    casts = (IN_DUCKDB.get(t, "{}::" + t).format(name) + f" AS {name}" for name, t in types.items())
    with duckdb.connect() as database:
        database.from_arrow(pa.table(texts)).project(", ".join(casts)).write_parquet(str(path))


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """For each night and table: its columns' types, its rows, and its file in each format."""
    scratch = tmp_path_factory.mktemp("parquet") / "part"
    found = {}
    with running_postgres() as postgres:
        postgres.run(TABLES)
        for day, changes in NIGHTS.items():
            postgres.run(changes)
            for table in re.findall(r"CREATE TABLE (\w+)", TABLES):
                types = types_of(postgres, table)
                rows = rows_as_text(postgres, table, types)
                files = {
                    name: postgres.run(f"COPY {table} TO STDOUT ({options})")
                    for name, options in COPY_OPTIONS.items()
                }
                if table != "terms":  # Parquet has no infinity.
                    write_parquet(scratch, types, rows)
                    files["parquet"] = scratch.read_bytes()
                found[day, table] = (types, rows, files)
    return found


def is_same(stored, text, type_, items=None):
    """Whether the stored value reads back as what Postgres printed."""
    if stored is None or text is None:
        return stored is None and text is None
    if type_ in ("text", "jsonb", "uuid"):
        return str(stored) == text
    match stored:
        case list():
            return stored == json.loads(items)
        case bytes():
            return f"\\x{stored.hex()}" == text
        case bool():
            return stored == (text == "t")
        case float() if math.isnan(stored):
            return text == "NaN"
        case float() if type_ == "real":
            return np.float32(stored) == np.float32(text)
        case int() | float() | Decimal():
            return Decimal(str(stored)) == Decimal(text)
        case datetime():
            return stored == datetime.fromisoformat(text)
        case date():
            return stored.isoformat() == text
    if type_ == "interval" and stored.startswith("P"):
        return parts_of_iso_interval(stored) == parts_of_interval(text)
    if type_.startswith("time "):
        return time.fromisoformat(stored) == time.fromisoformat(text)
    return stored == text


def parts_of_interval(text):
    pattern = r"(?:(\d+) mons? )?(?:(\d+) days? )?(\d+):(\d+):(\d+)"
    months, days, hours, minutes, seconds = map(int, re.fullmatch(pattern, text).groups("0"))
    return months, days, hours * 3600 + minutes * 60 + seconds


def parts_of_iso_interval(text):
    return tuple(map(Decimal, re.fullmatch(r"P(\d+)M(\d+)DT([\d.]+)S", text).groups()))


def differences(lone_feed, nights, format_):
    """The rows that are missing, and each value that is not the database's."""
    missing, wrong = [], []
    for (day, table), (types, rows, files) in nights.items():
        if format_ not in files or not rows:
            continue
        lone_feed.table = table
        has_names = format_ != "text without a header"
        columns = {name: name if has_names else f"_c{at}" for at, name in enumerate(types)}
        loaded = [row for row in lone_feed.rows() if row["dt"].isoformat() == day]
        by_id = {str(row[columns["id"]]): row for row in loaded}
        assert len(by_id) == len(loaded)
        assert by_id.keys() <= {str(row["id"]) for row in rows}
        for row in rows:
            if (stored := by_id.get(str(row["id"]))) is None:
                missing.append((day, table, row["id"]))
                continue
            wrong += [
                (day, table, row["id"], name, row[name], stored.get(column))
                for name, column in columns.items()
                if not is_same(stored.get(column), row[name], types[name], row.get(f"{name}_json"))
            ]
    return missing, wrong


def mended(config, table, kind):
    """The config with what a reject's reason asks for."""
    assert "`icefeed rebuild`" in kind.sample.reason
    # Without its line in the config, the field's type is inferred anew.
    above, mark, fields = config.partition(f'overrides."{table}"')
    fields, below = fields.split("\n  ]", 1)
    fields = re.sub(rf"\n *{{ name: {kind.field},.*", "", fields)
    return f"{above}{mark}{fields}\n  ]{below}"


@pytest.mark.parametrize("format_", [*COPY_OPTIONS, "parquet"])
def test_each_value_is_the_databases_or_is_rejected_with_a_remedy(
    nights, lone_feed, monkeypatch, format_
):
    monkeypatch.chdir(lone_feed.folder)
    config = None
    rejected = 0
    failed = {}
    for night in NIGHTS:
        for (day, table), (_, _, files) in nights.items():
            if day == night and format_ in files:
                lone_feed.write(f"{table}/dt={day}/part-0", files[format_])
                lone_feed.write(f"{table}/dt={day}/_SUCCESS", "")
        config = config or icefeed.draft_config(str(lone_feed.source))
        results = icefeed.Feeds.from_string(config).run_once()
        rejected += sum(result.rows_rejected for result in results.values())
        for name, result in results.items():
            if result.files_set_aside:
                failed[name] = " ".join(file.error or "" for file in result.files)
            assert result.error is None
    missing, wrong = differences(lone_feed, nights, format_)
    assert wrong == []
    assert len([row for row in missing if f"default.{row[1]}" not in failed]) == rejected
    assert {(table, id_) for _, table, id_ in missing} == REJECTED[format_]

    feeds = icefeed.Feeds.from_string(config)
    rejects = {name: kinds for name, feed in feeds.items() if (kinds := feed.rejects())}
    for name, kinds in rejects.items():
        for kind in kinds:
            config = mended(config, name.removeprefix("default."), kind)
        icefeed.Feeds.from_string(config)[name].rebuild()
    for name, error in failed.items():  # Without a header, a new column makes every row too long.
        assert "source.file.csv.ragged" in error
        config += f'\nfeeds.tables.overrides."{name}".source.file.csv.ragged = allow'
        icefeed.Feeds.from_string(config)[name].retry()
    assert differences(lone_feed, nights, format_) == ([], [])
