"""A real Debezium follows a real database through a seeded workload, and the replica equals it."""

import random

import pytest

from tests.support.debezium import Debezium, MariaDb
from tests.support.postgres import running_postgres
from tests.support.processes import Processes, free_port
from tests.support.replicas import in_order, load_shuffled, table_rows

pytestmark = [pytest.mark.long, pytest.mark.jvm]

KEYS = {"by_id": "id", "by_code": "code"}
"""Each table's `destination.keys`. Debezium itself splits only a change of the primary key, id."""
TABLE = """CREATE TABLE {name} (
    id int PRIMARY KEY, code int NOT NULL UNIQUE, state varchar(10) DEFAULT 'new',
    amount numeric(12, 2) DEFAULT 1, day date, body text);"""


def workload(draw, table, steps):
    """Yields statements that insert, update, delete and truncate, and that change both keys."""

    def values():
        day = f"'{draw.randint(1950, 2050)}-0{draw.randint(1, 9)}-15'"
        return {
            "state": draw.choice(["NULL", "DEFAULT", "'paid'", "''", "'é'"]),
            "amount": draw.choice(["NULL", "DEFAULT", f"{draw.uniform(-999, 999):.2f}"]),
            "day": draw.choice(["NULL", day]),
            # Postgres keeps so large a value apart, and logs it only when it changes.
            "body": draw.choice(["NULL", "'short'", f"'{draw.randbytes(6000).hex()}'"]),
        }

    codes = {}
    for step in range(steps):
        id_ = draw.randrange(25)
        code = draw.choice([code for code in range(40) if code not in codes.values()])
        other = draw.choice(list(codes) or [id_])
        where = f"WHERE id = {other}"
        if step in (steps // 4, steps // 2):
            codes.clear()
            yield f"TRUNCATE TABLE {table};"
        elif id_ not in codes and (other not in codes or draw.random() < 0.7):
            codes[id_] = code
            yield f"INSERT INTO {table} VALUES ({id_}, {code}, {', '.join(values().values())});"
        elif id_ not in codes:
            codes[id_] = codes.pop(other)
            # The insert that Debezium makes of this would lack a large value that stays as it is.
            yield f"UPDATE {table} SET id = {id_}, body = {values()['body']} {where};"
        elif draw.random() < 0.2:
            codes[other] = code
            yield f"UPDATE {table} SET code = {code} {where};"
        elif draw.random() < 0.2:
            del codes[other]
            yield f"DELETE FROM {table} {where};"
        else:
            name, value = draw.choice(list(values().items()))
            yield f"UPDATE {table} SET {name} = {value} {where};"


SWAPPED = """CREATE TABLE swapped (
    id int PRIMARY KEY DEFERRABLE, code int NOT NULL UNIQUE DEFERRABLE, body text);
    ALTER TABLE swapped REPLICA IDENTITY FULL;"""
SWAPS = """INSERT INTO swapped SELECT n, n, 'row ' || n % 3 FROM generate_series(1, 9) n;
    UPDATE swapped SET id = id + 1;
    UPDATE swapped SET code = code + 1;
    UPDATE swapped SET id = 12 - id;
    UPDATE swapped SET code = 5 - code WHERE code IN (2, 3);
    INSERT INTO swapped VALUES (101, 101, 'the end');"""


def create_tables(database):
    for table in KEYS:
        database.run(TABLE.format(name=table))
        database.run(f"INSERT INTO {table} VALUES (100, 100, NULL, NULL, NULL, 'in the snapshot');")


def capture(database, debezium):
    """Runs the workload once the snapshot is taken, and returns each table's events."""
    for table in KEYS:
        debezium.wait_for(table, "in the snapshot")
    for seed, table in enumerate(KEYS):
        database.run("\n".join(workload(random.Random(seed), table, steps=400)))
        database.run(f"INSERT INTO {table} VALUES (101, 101, NULL, NULL, NULL, 'the end');")
        debezium.wait_for(table, "the end")
    return {table: debezium.events(table) for table in KEYS}


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    """Each table's events, and its rows at the end."""
    folder = tmp_path_factory.mktemp("postgres")
    port = free_port()
    settings = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
    }
    with running_postgres(port) as database, Processes(folder) as processes:
        create_tables(database)
        database.run("ALTER TABLE by_code REPLICA IDENTITY FULL;")
        database.run(SWAPPED)
        debezium = Debezium(processes, folder / "events", port, settings)
        events = capture(database, debezium)
        database.run(SWAPS)
        debezium.wait_for("swapped", "the end")
        columns = "id, code, state, amount::text, day, body"
        tables = {t: (events[t], database.rows(f"SELECT {columns} FROM {t}")) for t in KEYS}
        swapped = debezium.events("swapped"), database.rows("SELECT id, code, body FROM swapped")
        return tables | {"swapped": swapped}


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    """Each table's events, and its rows at the end."""
    folder = tmp_path_factory.mktemp("mariadb")
    port = free_port()
    settings = {
        "connector.class": "io.debezium.connector.mariadb.MariaDbConnector",
        "database.server.id": 2,
        "database.include.list": "shop",
        "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
    }
    with Processes(folder) as processes:
        database = MariaDb(processes, folder / "server", port)
        create_tables(database)
        events = capture(database, Debezium(processes, folder / "events", port, settings))
        row = """JSON_OBJECT('id', id, 'code', code, 'state', state,
            'amount', CAST(amount AS char), 'day', day, 'body', body)"""
        return {t: (events[t], database.objects(f"SELECT {row} FROM {t}")) for t in KEYS}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("table", KEYS)
@pytest.mark.parametrize("database", ["postgres", "mariadb"])
def test_the_replica_equals_the_database(request, feed, database, table, seed):
    events, rows = request.getfixturevalue(database)[table]
    assert sum(b'"op":"t"' in line for line in events) == 2
    feed.set("source { changes = debezium, schema = null }", f"destination.keys = [{KEYS[table]}]")
    load_shuffled(feed, events, random.Random(seed))
    assert table_rows(feed) == in_order(rows)
    assert not feed.rejects()


@pytest.mark.parametrize("key", ["id", "code"])
def test_statements_that_swap_and_shift_keys_lose_no_row(feed, postgres, key):
    events, rows = postgres["swapped"]
    events = [line for line in events if line.strip() != b"null"]
    feed.set("source { changes = debezium, schema = null }", f"destination.keys = [{key}]")
    for start in range(0, len(events), 7):
        feed.write(f"{start:03}.json", b"".join(events[start : start + 7]))
        feed.run()
    assert table_rows(feed) == in_order(rows)
    assert not feed.rejects()
