"""`upsert` and `insert_missing`."""

import itertools
import json
import random
import re
from datetime import UTC, datetime

import pytest

from icefeed.errors import ConfigError
from icefeed.worker import tasks
from tests.support.merge_model import FILE_TIME, Model, Rules, random_record
from tests.support.processes import ROOT

pytestmark = [pytest.mark.both_engines, pytest.mark.both_formats]

SCHEMA = """source.schema = [
    { name: id, type: int }, { name: part, type: string }, { name: op, type: string }
    { name: at, type: int }, { name: n, type: int }, { name: tags, type: array, items: int }
    { name: no, type: int }
    { name: s, type: struct, properties: [
        { name: at, type: int }, { name: deep, type: struct, properties: [
            { name: x, type: int }, { name: y, type: int }
        ] }
    ] }
]"""
# tests/merge/ holds every combination against the model. These are the fullest and the default.
RULES = {
    "fullest": Rules(order_by="s.at", partial=True, deletes="hard", rising=True),
    "default": Rules(),
}


@pytest.mark.repeats_in_ci(rules=RULES["fullest"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_any_cut_into_batches_gives_what_one_record_after_another_would(feed, rules, monkeypatch):
    """Each of the 300 keys is a story of about five records. Files come late, and rejects last."""
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 9000)
    monkeypatch.setattr(tasks, "_SMALLEST_TASK_BYTES", 1)
    chance = random.Random(f"{rules} {feed.format}")
    records = [random_record(chance) | {"no": no} for no in range(1500)]
    rejected = set(chance.sample(range(len(records)), 200))
    ends = sorted(chance.sample(range(10, len(records), 10), 8))
    files = [records[start:end] for start, end in itertools.pairwise([0, *ends, None])]
    arrivals = chance.sample(range(len(files)), len(files))
    cuts = [0, *sorted(chance.sample(range(1, len(files)), 2)), len(files)]
    job, model = feed.set(SCHEMA, rules.config(), "source.new_fields = reject").job(), Model(rules)

    def overtaken():
        rows = {(r["id"], r["part"]): {k.lower(): v for k, v in r.items()} for r in feed.rows()}
        assert (rows, len(feed.rows())) == (model.rows, len(rows))
        kept = [row for row in feed.rows("_rejects") if row["code"] == "overtaken"]
        return {json.loads(row["record"])["no"] for row in kept}

    for first, last in itertools.pairwise(cuts):
        batch = []
        for index in sorted(arrivals[first:last]):
            seconds = index // 2 + 1  # Pairs share a time, and only there do the names count.
            sent = [r | ({"odd": 1} if r["no"] in rejected else {}) for r in files[index]]
            feed.send_records(f"{9 - index // 2}-{index}", *sent, modified=seconds)
            for record in files[index] if rules.mode == "upsert" and not rules.order_by else ():
                record[FILE_TIME] = datetime.fromtimestamp(seconds, UTC)
            batch += [record for record in files[index] if record["no"] not in rejected]
        job.drain()
        late = model.apply_batch(batch)
        kept = overtaken() & {record["no"] for record in batch}
        assert {r["no"] for r in late if not model.has_superseded(r)} <= kept
        assert kept <= {record["no"] for record in late if rules.partial}

    retried = [records[no] for no in sorted(rejected | overtaken())]
    feed.set("source.new_fields = ignore").retry()
    staying = {record["no"] for record in model.retry(retried)}
    assert (overtaken(), len(feed.rows("_rejects"))) == (staying, len(staying))
    assert 0 < len(staying) < len(retried)


@pytest.fixture
def keyed(feed):
    return feed.set("destination { mode = upsert, keys = id }")


@pytest.mark.parametrize("transform", ["", "transform.where = \"note != 'ignored'\""])
def test_a_null_key_is_a_reject(keyed, transform):
    keyed.set(transform)
    keyed.write("a", '{"id": 1, "note": "x"}\n{"note":  "y"}\n{"id": null, "note": "ignored"}')
    keyed.run()
    rejects = sorted((r["line"], r["field"], r["reason"]) for r in keyed.rows("_rejects"))
    lines = [2] if transform else [2, 3]
    assert (keyed.ids(), rejects) == ([1], [(n, "id", "a value is required") for n in lines])
    assert '{"note":  "y"}' in [row["record"] for row in keyed.rows("_rejects")]


@pytest.mark.with_sql
def test_insert_missing_lets_a_users_edit_survive_a_file_that_is_sent_again(feed):
    feed.set("destination { mode = insert_missing, keys = id }")
    feed.send_records("a", {"id": 1, "note": "first"}, {"id": 1, "note": "second"})
    feed.run()
    feed.sql("UPDATE {t} SET note = concat(note, ', edited')")
    feed.send_records("again", {"id": 1, "note": "first"}, {"id": 2, "note": "new"})
    feed.run()
    assert feed.by_id("note") == {1: "first, edited", 2: "new"}


@pytest.mark.spark
@pytest.mark.platform
def test_an_update_leaves_the_users_own_columns_and_a_delete_needs_only_its_key(keyed):
    keyed.sql("CREATE TABLE {t} (id INT, note STRING NOT NULL, own STRING) USING {format}")
    keyed.sql("INSERT INTO {t} SELECT CAST(id AS INT), 'old', 'mine' FROM range(4)")
    keyed.set("source.file.include_existing = true", "source.schema += { name: op, type: string }")
    keyed.set('transform.sql = "SELECT id, note FROM batch"')
    keyed.set("""destination { delete_when = "op = 'D'", lineage = true }""")
    deletes = [{"id": id_, "op": "D"} for id_ in (1, 2)]
    keyed.send_records(
        "a", {"id": 0, "note": "new"}, *deletes, {"id": 2, "note": "back"}, {"id": 3}
    )
    keyed.run()
    assert keyed.by_id("note", "own") == {0: ("new", "mine"), 2: ("back", None), 3: ("old", "mine")}
    assert [id_ for id_, file in keyed.by_id("_source_file").items() if not file] == [3]
    assert (keyed.rejects("line"), "op" in keyed.arrow().column_names) == ([(5,)], False)


def test_names_stay_text_in_a_merge_and_the_table_grows(feed):
    feed.set("""
        source.schema = [
            { name: id, type: int }, { name: new, type: int }, { name: "k`${x}", type: int }
            { name: "a.b", type: struct, properties: [
                { name: "it's", type: int }, { name: row, type: int }
            ] }
        ]
        source.new_fields = add
        destination { mode = upsert, keys = ID, partial = true, order_by = new }
    """)
    job = feed.job()
    feed.send_records("a", {"id": 1, "k`${x}": 1, "a.b": {"it's": 1}})
    job.drain()
    feed.send_records("b", {"id": 1, "a.b": {"row": 2, "c d": 3}, "m": "x"})
    job.drain()
    assert feed.rows() == [
        {"id": 1, "k`${x}": 1, "a.b": {"it's": 1, "row": 2, "c d": 3}, "new": None, "m": "x"}
    ]


@pytest.mark.spark
@pytest.mark.iceberg_only
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("destination.update_when=new.nope > old.id", r"update_when: .*`nope` cannot be resolved"),
        ("destination.update_when=note > 'a'", r"update_when: .*ambiguous"),
        ("destination.delete_when=Op = 'D'", r"delete_when: .*`Op` cannot be resolved"),
        ("destination.delete_when=id", r"delete_when: .*(BOOLEAN|boolean)"),
        ("transform.sql=SELECT note FROM batch", r"keys: 'id' is not a loaded column"),
    ],
)
def test_a_mistake_is_reported_at_the_start(keyed, setting, message):
    with pytest.raises(ConfigError, match=message):
        keyed.job(setting)
    assert not keyed.exists()


@pytest.mark.spark
@pytest.mark.platform
def test_the_change_file_example_loads(feed, monkeypatch):
    monkeypatch.chdir(ROOT)
    feed.set((ROOT / "conf" / "dms.conf").read_text(), f"destination.table = {feed.table}").run()
    assert feed.by_id("name", "city") == {
        1: ("Ada", "Paris"),
        3: ("Chen", "Lima"),
        4: ("Dara", None),
    }


def rows_of_the_docs():
    page = (ROOT / "docs" / "modes.md").read_text()
    table = re.search(r"the row afterwards \|\n.*?\n(.*?)\n\n", page, re.DOTALL)[1]
    return [
        [re.findall("`(.*?)`", cell) for cell in row.split("|")[1:4]] for row in table.split("\n")
    ]


@pytest.mark.parametrize(("keys", "records", "after"), rows_of_the_docs())
def test_each_key_does_what_the_docs_show(feed, keys, records, after):
    def record(text):
        return dict(zip(("id", "day", "price", "note"), json.loads(f"[1, {text}]"), strict=True))

    fields = (f"{{ name: {name}, type: int }}" for name in ("id", "day", "price"))
    feed.set(f"source.schema = [{', '.join(fields)}, {{ name: note, type: string }}]")
    feed.set(f"destination {{ mode = upsert, keys = [id], {keys[0]} }}")
    for name, batch in (("stored", ['5, 120, "a"']), ("batch", records)):
        feed.send_records(name, *map(record, batch))
        feed.run()
    rows = [(1, *values) for values in feed.by_id("day", "price", "note").values()]
    assert rows == [tuple(record(text).values()) for text in after[:1]]


def test_the_docs_update_part_of_a_struct_only_when_its_time_is_newer(feed):
    page = (ROOT / "docs" / "modes.md").read_text()
    feed.set(re.search(r"## Part of a struct.*?```hocon\n(.*?)```", page, re.DOTALL)[1])
    job = feed.set(f"destination.table = {feed.table}").job()
    for day, profile in [
        (2, {"email": "a", "phone": "1"}),
        (3, {"email": "b"}),
        (1, {"phone": "2"}),
    ]:
        feed.send_records(str(day), {"id": 1, "profile": profile | {"seen_at": f"2026-01-0{day}"}})
        job.drain()
    (profile,) = feed.by_id("profile").values()
    assert (profile["email"], profile["phone"], profile["seen_at"].day) == ("b", "1", 3)


@pytest.mark.usefixtures("short_grace")
@pytest.mark.parametrize("point", ["after_ledger", "after_rows"])
def test_a_crash_applies_each_change_once(keyed, crash_at, point):
    keyed.set('destination.update_when = "new.note > old.note"')
    keyed.send_records("a", {"id": 1, "note": "a"}, {"id": "x"})
    crash_at(point, keyed)
    keyed.send_records("b", {"id": 1, "note": "b"}, {"id": 2, "note": "b"})
    keyed.run()
    assert (keyed.by_id("note"), keyed.rejected_ids()) == ({1: "b", 2: "b"}, ["x"])


@pytest.mark.platform
@pytest.mark.repeats_in_ci
@pytest.mark.usefixtures("short_grace")
def test_a_merge_that_was_only_asleep_does_not_overwrite_later_ones(keyed, at):
    keyed.send_records("a", {"id": 1, "note": "old"}, modified=1)
    at("before_rows", lambda: (keyed.send_records("b", {"id": 1, "note": "new"}), keyed.run()))
    assert keyed.run().file_count == 0
    assert keyed.by_id("note") == {1: "new"}
