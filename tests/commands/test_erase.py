"""`erase` leaves no stored copy of a value, keeps its records out, and changes nothing else."""

import gzip
import io
import json
import logging
import uuid
from contextlib import nullcontext
from functools import partial

import pyarrow as pa
import pytest

from icefeed import ConfigError, IcefeedError
from tests.support.stored_bytes import places_with

in_long_run = partial(pytest.param, marks=pytest.mark.long)

ANN = "ann.miller@example.com"
JO_ANN = f"jo.{ANN}"
"""Someone else, whose address only ends like Ann's. She is in no test that searches bytes."""
FIELDS = "{ name: id, type: int }, { name: email, type: string }, { name: qty, type: int }"
STEPS = [
    "erase_deleted",
    "expiry_landed",
    *map(in_long_run, ["after_ledger", "erase_recorded", "erase_counted"]),
    *map(in_long_run, ["erase_cleaned", "erase_expired"]),
]

pytestmark = pytest.mark.usefixtures("short_grace")


@pytest.fixture
def feed(feed):
    return feed.set(f"source.schema = [{FIELDS}]")


def person(id_, email=None, qty=1, **more):
    return {"id": id_, "email": email or f"p{id_}@example.org", "qty": qty, **more}


def load_ann_everywhere(feed):
    """Puts her into rows, rejects, a message of the ledger, and the bounds of each."""
    feed.send_records("a.json", person(1), person(2, ANN), person(3, qty="many"))
    feed.send_records("b.json", person(4), person(5, ANN, qty="many"), person(6, ANN))
    feed.run()
    feed.send_records("c.json", person(ANN, ANN))
    feed.write("d.json", f'{json.dumps(person(7))}\n{{"email": "{ANN}", "id"\n')
    feed.run()
    assert places_with(feed.warehouse, ANN)


def check_only_ann_is_gone(feed):
    assert places_with(feed.warehouse, ANN) == []
    assert feed.by_id("email", "qty") == {n: (f"p{n}@example.org", 1) for n in (1, 4, 7)}
    texts = [row["record"] for row in feed.rows("_rejects")]
    assert sorted(texts, key=bool) == [None, json.dumps(person(3, qty="many"))]
    assert feed.verify().differences == []


def counts(feed):
    columns = ("file", "rows_loaded", "rows_rejected", "rows_filtered")
    return {file: tuple(numbers) for file, *numbers in feed.ledger(*columns)}


def stored_files(feed):
    return {path: path.read_bytes() for path in feed.warehouse.rglob("*") if path.is_file()}


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_no_file_keeps_the_value_and_no_command_brings_it_back(feed, caplog):
    feed.set("destination { lineage = true, partitions = [email] }")
    load_ann_everywhere(feed)
    caplog.clear()
    caplog.set_level(logging.DEBUG, "icefeed")

    erased = feed.erase("email", ANN)

    assert (erased.rows, erased.rejects, erased.messages) == (2, 1, 1)
    assert [(kept.kind, kept.path[-6:]) for kept in erased.kept] == [("unproven", "d.json")]
    holding = [(file.kind, file.path.rpartition("/")[2]) for file in erased.files]
    assert holding == [("holds", f"{name}.json") for name in "abcd"]
    assert "ann.miller" not in caplog.text
    check_only_ann_is_gone(feed)
    expected = {"a.json": (1, 1, 1), "b.json": (1, 0, 2), "c.json": (0, 0, 0), "d.json": (1, 1, 0)}
    assert counts(feed) == expected

    feed.send_records("e.json", person(8, ANN))
    feed.send_records("f.json", person(9, ANN, qty="many"))
    assert feed.run().rows_filtered == 2
    feed.reload("b.json")
    feed.retry()
    feed.rebuild()
    check_only_ann_is_gone(feed)
    assert counts(feed) == expected | dict.fromkeys(["c.json", "e.json", "f.json"], (0, 0, 1))
    assert feed.status().is_well


@pytest.mark.spark
@pytest.mark.both_formats
def test_spark_keeps_out_what_its_sql_computes_and_shows_no_value(feed, spark):
    feed.set('transform.sql = "SELECT id, lower(email) AS who FROM batch"')
    feed.set("destination.rejects.keep_text = true")
    feed.send_records("a.json", person(1), person(2, ANN.upper()), person(3, ANN, qty="many"))
    feed.run()

    feed.erase("who", ANN)
    feed.send_records("c.json", person(4), person(5, ANN.title()))

    assert feed.run().rows_filtered == 1
    assert places_with(feed.warehouse, ANN) == []
    assert (feed.ids(), feed.rejects("line", "record")) == ([1, 4], [(3, None)])
    shown = spark._jsparkSession.sharedState().statusStore().executionsList().iterator()
    plans = []
    while shown.hasNext():
        query = shown.next()
        plans.append(f"{query.description()} {query.physicalPlanDescription()}")
    assert any("sha2" in plan for plan in plans)
    assert not any(ANN in plan for plan in plans)


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.parametrize("point", STEPS)
def test_it_can_be_run_again_after_a_crash(feed, crash_at, point):
    if feed.format == "delta" and point.startswith("expiry"):
        feed.set("destination.partitions = [email]")
        point = "erase_checkpointed"
    load_ann_everywhere(feed)

    crash_at(point, feed, lambda: feed.erase("email", ANN))
    feed.erase("email", ANN)

    check_only_ann_is_gone(feed)


@pytest.mark.long
@pytest.mark.parametrize("lineage", ["true", "false"])
def test_verify_still_finds_a_row_that_is_missing(feed, crash_at, lineage):
    feed.set(f"destination.lineage = {lineage}")
    feed.send_records("a.json", person(1), person(2, ANN), person(3))
    feed.run()
    crash_at("erase_counted", feed, lambda: feed.erase("email", ANN))
    feed.erase("email", ANN)
    assert feed.verify().differences == []

    feed.iceberg().delete("id = 3")

    assert [found.kind for found in feed.verify().differences] == ["missing_rows"]


def test_others_rows_and_rejects_stay(feed):
    feed.send_records(
        "a.json",
        person(42),
        person(420, qty=42),
        person(42, qty="many"),
        person(421, qty="42 boxes"),
        person(7, JO_ANN),
        person(8, JO_ANN, qty="many"),
        person(9, qty=ANN),
    )
    feed.write("b.json", '{"id": 1}\n{"id": 42, "qty"\n{"id": 420, "qty"\n')
    feed.run()

    by_number = feed.erase("id", "042")
    by_text = feed.erase("email", ANN)

    assert feed.ids() == [1, 7, 420]
    assert [line for _, line in feed.rejects("path", "line")] == [4, 6, 7, 2, 3]
    assert [(k.kind, k.path[-6:], k.detail[:20]) for k in by_number.kept + by_text.kept] == [
        ("unproven", "b.json", "the reject of line 2"),
        ("mentions", "a.json", "the reject of line 7"),
    ]


@pytest.mark.parametrize(
    ("format_", "content"),
    [
        ("json", b'{"id": 1}\n{"email": "ren\\u00e9e\\u0040example.com", "id"\n'),
        ("json", b'{"id": 1}\n{"email": "ren\xe9e@example.com", "id": 2}\n{"id": "\xc3\xa9"}\n'),
        in_long_run("csv", "id;email;qty\n1;;1\nx;renée@example.com;1\n".encode("utf-16")),
        in_long_run(
            "csv", gzip.compress("id,email,qty\n1,,1\n2,RENÉE@example.com,1,more\n".encode())
        ),
    ],
    ids=["escaped", "misencoded", "utf-16", "ragged"],
)
def test_a_reject_is_found_however_it_spells_the_value(feed, format_, content):
    feed.set(f"source.file.format = {format_}", "destination.lineage = true")
    feed.write("a", content)
    feed.run()

    erased = feed.erase("email", "renée@example.com")
    feed.reload("a")

    assert erased.rejects + len(erased.kept) == 1
    assert [file.kind for file in erased.files] == ["holds"]
    assert feed.ids() == [1]
    assert not any("example" in (row["record"] or "") for row in feed.rows("_rejects"))


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_reject_that_may_be_anothers_stays_without_its_text(feed):
    feed.set("source.file.format = csv")
    feed.write("a.csv", "id,email,qty\n1,Al,1\n2,Mary Ann Smith,1,x\n3,Ann Smith,1,x\n4,Bo,1,x\n")
    feed.run()

    erased = feed.erase("email", "Ann Smith")
    feed.write("b.csv", "id,email,qty\n5,Cy,1\n6,Ann Smith Jr,1,x\n")
    feed.run()

    assert (erased.rejects, [kept.kind for kept in erased.kept]) == (0, ["unproven"] * 2)
    assert places_with(feed.warehouse, "Ann Smith") == []
    feed.set("source.file.csv.ragged = allow").retry()
    assert (feed.ids(), feed.verify().differences) == ([1, 2, 4, 5, 6], [])


@pytest.mark.parametrize("bad_rows", ["reject", "rescue"])
def test_a_short_value_does_not_come_back_as_a_cell_of_an_unread_record(feed, bad_rows):
    feed.set("source.file.format = csv", f"source.bad_rows = {bad_rows}")
    feed.write("a.csv", "id,email,qty\n1,Al,1\n")
    feed.run()
    feed.erase("id", 42)

    feed.write("b.csv", f"id,email,qty\n2,Bo,1\n42,{ANN},1,x\n3,Cy,42 boxes,x\n")
    feed.run()

    assert places_with(feed.warehouse, ANN) == []
    assert places_with(feed.warehouse, "42 boxes")
    assert [row["line"] for row in feed.rows("_rejects") if not row["record"]] == [3]


@pytest.mark.both_engines
def test_a_rescued_row_goes_only_if_the_value_is_its_columns(feed):
    feed.set("source { bad_rows = rescue, new_fields = rescue }", "destination.lineage = true")
    fields = FIELDS.replace("string", 'string, matches: "p.*"')
    feed.set(f"source.schema = [{fields}]")
    feed.send_records("a.json", person(1, friend=ANN), {"id": 2, "friend": ANN}, person(3, ANN))
    feed.run()

    erased = feed.erase("email", ANN)

    assert (feed.ids(), [kept.kind for kept in erased.kept]) == ([1, 2], ["unread"])
    feed.reload("a.json")
    assert (feed.ids(), counts(feed)) == ([1, 2], {"a.json": (2, 0, 1)})


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.parametrize("mode", [in_long_run("upsert"), "history"])
def test_a_merge_keeps_no_version_deleted_row_or_remembered_key(feed, mode):
    feed.set(
        f"destination {{ mode = {mode}, keys = [email], order_by = id }}",
        'destination.delete_when = "qty = 0"',
    )
    if mode == "history":
        feed.set("destination.partitions = [email]")
    if feed.format == "delta":
        feed.set('destination.properties { "delta.enableDeletionVectors" = true }')
    others = [person(n) for n in range(10, 13)]
    for number, qty in enumerate([1, 2, 0], 1):
        feed.send_records(f"{number}.json", person(number, ANN, qty), *others)
        feed.run()
        others = []

    erased = feed.erase("email", ANN)
    feed.send_records("late.json", person(4, ANN), person(5, ANN, 0), person(13))
    feed.run()

    assert (erased.rows, erased.remembered_deletes) == ((0, 1) if mode == "upsert" else (2, 3))
    assert places_with(feed.warehouse, ANN) == []
    assert feed.ids() == list(range(10, 14))


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ("format = csv, header = false", "{},{},{}\n"),
        in_long_run(
            'format = text, text.pattern = "(?P<id>.+) (?P<email>.+) (?P<qty>.+)"', "{} {} {}\n"
        ),
        in_long_run(
            "format = xml, xml.row_tag = p", "<p><id>{}</id><email>{}</email><qty>{}</qty></p>\n"
        ),
    ],
    ids=["csv", "text", "xml"],
)
def test_a_retry_judges_rejects_as_their_file_was_read(feed, setting, line):
    records = [(1, "al", 1), (2, "bo", 2**40), (3, "cy", "many"), (42, "di", "many")]
    text = "".join(line.format(*record) for record in records)
    feed.set(f"source.file {{ {setting} }}", "destination.rejects.keep_text = false")
    feed.write("a", f"<all>{text}</all>" if "xml" in setting else text)
    feed.run()
    feed.erase("id", 42)

    feed.set(f"source.schema = [{FIELDS.replace('int', 'bigint')}]")
    feed.retry()

    assert (feed.ids(), feed.rejects("line")) == ([1, 2], [(3,)])


@pytest.mark.parametrize("mode", [in_long_run("upsert"), "history"])
def test_a_snapshot_is_compared_with_the_rows_that_are_left(feed, mode):
    feed.set(f"destination {{ mode = {mode}, keys = [id], delete_missing = true }}")

    def send(name, others, qty):
        feed.send_records(name, *map(person, others), *(person(n, ANN, qty) for n in range(5, 9)))
        return [file.reason for file in feed.run().files]

    send("a.json", [1, 2, 3], qty=1)
    send("b.json", [1, 2, 3], qty=2)
    feed.erase("email", ANN)

    assert send("c.json", [1], qty=2) == ["too_few_rows"]
    send("d.json", [1, 2, 4], qty=2)
    assert 4 in feed.ids()


def test_a_key_that_may_come_back_with_another_value_is_listed(feed):
    feed.set("destination { mode = upsert, keys = [id], order_by = qty }")
    feed.send_records("a.json", person(1), person(1, ANN, qty=2), person(2))
    feed.run()

    (kept,) = feed.erase("email", ANN).kept

    assert (kept.kind, kept.detail.partition(":")[0]) == ("key", "the key id = 1")
    assert feed.erase("id", 1).kept == []
    feed.rebuild()
    assert feed.ids() == [2]


def test_a_delete_that_has_the_value_still_removes_its_key(feed):
    feed.set('destination { mode = upsert, keys = [id], delete_when = "qty = 0" }')
    feed.send_records("1.json", person(1), person(2))
    feed.run()
    feed.erase("email", ANN)

    feed.send_records("2.json", person(1, ANN, qty=0), person(2, ANN))
    feed.run()

    assert feed.by_id("email") == {2: "p2@example.org"}


def lower_email(rows):
    return rows.append_column("who", pa.compute.utf8_lower(rows["email"])).drop_columns("email")


def test_a_column_that_a_function_computes_keeps_its_records_out(feed):
    feed.set(f'transform.python = "{__name__}:lower_email"')
    feed.send_records("a.json", person(1), person(2, ANN.upper()), person(3, ANN.upper(), "many"))
    feed.run()

    erased = feed.erase("who", ANN)
    feed.rebuild()

    assert [file.kind for file in erased.files] == ["holds"]
    assert (feed.ids(), counts(feed)) == ([1], {"a.json": (1, 1, 1)})


def normalise_email(rows):
    emails = pa.compute.replace_substring(pa.compute.utf8_lower(rows["email"]), " at ", "@")
    return rows.set_column(1, "email", emails)


def test_a_value_that_a_function_normalises_is_found_as_the_files_spell_it(feed):
    feed.set(f'transform.python = "{__name__}:normalise_email"')
    feed.set("destination.rejects.keep_text = true")
    feed.send_records("a.json", person(1), person(2, ANN.replace("@", " at ")))
    feed.send_records("b.json", person(3), person(4, ANN.upper(), "many"))
    feed.run()

    erased = feed.erase("email", ANN)
    feed.send_records("c.json", person(5), person(6, ANN.upper(), "many"))
    feed.run()

    assert [file.path[-6:] for file in erased.files] == ["a.json", "b.json"]
    assert [kept.kind for kept in erased.kept] == ["unproven"]
    assert places_with(feed.warehouse, ANN.upper()) == []


@pytest.mark.both_engines
def test_a_member_of_a_struct_stays_out_in_another_type(feed):
    schema = "source.schema = [{ name: id, type: int }, { name: user, %s }]"
    feed.set(schema % "type: struct, properties: [{ name: no, type: int }]")
    feed.send_records("a.json", {"id": 1, "user": {"no": 420}}, {"id": 2, "user": {"no": 42}})
    feed.run()

    assert feed.erase("user.no", 42).rows == 1
    feed.set(schema % 'type: struct, properties: [{ name: no, type: "decimal(9,2)" }]')
    feed.rebuild()

    assert feed.ids() == [1]


def test_a_rebuild_does_not_drop_the_column_in_silence(feed):
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.run()
    feed.erase("email", ANN)
    feed.set("source.schema = [{ name: id, type: int }, { name: mail, type: string, from: email }]")

    with pytest.raises(IcefeedError, match=r"'icefeed\.erased-column\.email' = 'NAME'"):
        feed.rebuild()
    renaming = feed.iceberg().transaction().set_properties({"icefeed.erased-column.email": "mail"})
    renaming.commit_transaction()
    feed.rebuild()

    assert feed.by_id("mail") == {1: "p1@example.org"}


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.parametrize(
    "point",
    [*map(in_long_run, ["before_ledger", "before_rejects", "before_rows"]), "after_rejects"],
)
def test_a_batch_that_is_under_way_does_not_bring_the_value(feed, at, point):
    feed.set("destination.lineage = true")
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.run()
    feed.send_records("b.json", person(3), person(4, ANN), person(5, ANN, "many"))
    at(point, lambda: feed.erase("email", ANN))

    feed.run()

    assert (feed.ids(), feed.rejected_ids(), feed.verify().differences) == ([1, 3], [], [])
    assert places_with(feed.warehouse, ANN) == []


def test_another_jobs_batch_and_counts_are_seen_to(feed, at):
    feed.set("destination.lineage = true", "source.file.include_existing = true")
    other = ["name=other", f"source.file.path={feed.folder / 'other'}"]
    feed.send_records("a.json", person(1))
    feed.send_records("../other/a.json", person(2), person(3, ANN))
    feed.run()
    feed.run(*other)
    feed.send_records("../other/b.json", person(4), person(5, ANN))
    at("before_ledger", lambda: feed.erase("email", ANN))

    feed.run(*other)

    assert feed.ids() == [1, 2, 4]
    assert feed.verify().differences == feed.api(*other).verify().differences == []
    assert places_with(feed.warehouse, ANN) == []


def test_a_compaction_that_has_read_the_rows_does_not_land(feed, at):
    feed.set("destination { mode = upsert, keys = [id] }")
    for number, email in [(1, ANN), (2, None)]:
        feed.send_records(f"{number}.json", person(number), person(number + 2, email))
        feed.run()
    at("compaction_written", lambda: feed.erase("email", ANN))

    feed.maintain()

    assert feed.ids() == [1, 2, 4]
    assert places_with(feed.warehouse, ANN) == []


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.parametrize(
    "point",
    ["before_ledger", in_long_run("after_rejects"), "after_rebuild_step"],
)
def test_what_a_crashed_batch_or_rebuild_has_staged_goes(feed, crash_at, point, monkeypatch):
    feed.send_records("a.json", person(1), person(2, ANN), person(3, ANN, "many"))
    feed.run()
    feed.send_records("b.json", person(4, ANN), person(5, ANN, "many"), person(6))
    feed.send_records("c.json", {"id": ANN})
    with monkeypatch.context() as killed:  # A killed process closes no draft.
        killed.setattr("icefeed.commands.rebuild.drafts.closing", nullcontext)
        crash_at(point, feed, feed.rebuild if "rebuild" in point else feed.run)

    feed.erase("email", ANN)
    feed.run()

    assert places_with(feed.warehouse, ANN) == []
    assert feed.ids() == [1, 6]


def test_a_half_written_file_goes_and_anothers_file_is_named(feed):
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.run()
    (written,) = (feed.place() / "data").iterdir()
    half = written.with_name(f"{uuid.uuid4()}{written.name[36:]}")
    half.write_bytes(written.read_bytes()[:-8])
    export = written.with_name("export.parquet")
    export.write_bytes(written.read_bytes())

    with pytest.raises(IcefeedError, match=r"has export\.parquet, which it does not use"):
        feed.erase("email", ANN)
    export.unlink()

    feed.erase("email", ANN)
    assert not half.exists()


def test_the_error_of_a_run_is_blanked_in_every_version_of_the_ledger(feed):
    feed.send_records("a.json", person(1))
    feed.run()
    feed.send_records("b.json", person(2, qty=ANN))
    with pytest.raises(IcefeedError, match="stops the job"):
        feed.run("source.bad_rows=fail")
    assert places_with(feed.warehouse, ANN)

    feed.erase("email", ANN)

    assert places_with(feed.warehouse, ANN) == []
    assert "[hidden] is not" in feed.status().failure.error


def test_what_an_earlier_delete_has_left_in_a_manifest_goes(feed):
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.run()
    feed.iceberg().delete("id = 2")
    feed.maintain("destination.maintenance.max_snapshots=1")
    assert places_with(feed.warehouse, ANN)

    feed.erase("email", ANN)

    assert places_with(feed.warehouse, ANN) == []


@pytest.mark.both_engines
def test_a_tag_that_holds_the_value_is_named_and_any_other_is_no_obstacle(feed):
    for name, email in [("before", None), ("audit", ANN)]:
        feed.send_records(f"{name}.json", person(len(name), email))
        feed.run()
        feed.iceberg().manage_snapshots().create_tag(feed.version(), name).commit()

    with pytest.raises(IcefeedError, match="The tag 'audit' of") as refusal:
        feed.erase("email", ANN)
    assert "before" not in str(refusal.value)
    assert feed.ids() == [6]
    feed.iceberg().manage_snapshots().remove_tag("audit").commit()
    feed.erase("email", ANN)

    assert places_with(feed.warehouse, ANN) == []
    assert set(feed.iceberg().refs()) == {"main", "before"}


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("history.expire.max-snapshot-age-ms", "86400000", "history.expire"),
        in_long_run("history.expire.min-snapshots-to-keep", "3", "history.expire"),
        in_long_run("gc.enabled", "false", "gc.enabled"),
    ],
)
def test_the_owners_retention_stands(feed, key, value, said):
    feed.set("destination.lineage = true").send_records("a.json", person(1), person(2, ANN))
    feed.run()
    feed.iceberg().transaction().set_properties({key: value}).commit_transaction()

    with pytest.raises(IcefeedError, match=said):
        feed.erase("email", ANN)

    assert feed.ids() == [1]
    assert places_with(feed.warehouse, ANN)


@pytest.mark.long
@pytest.mark.parametrize("way", ["delta"])
def test_the_owners_retention_stands_on_delta(feed):
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.run()
    feed.sql(
        "ALTER TABLE {t} SET TBLPROPERTIES ('delta.logRetentionDuration' = 'interval 90 days')"
    )

    with pytest.raises(IcefeedError, match=r"its own delta\.logRetentionDuration"):
        feed.erase("email", ANN)
    feed.erase("email", ANN, overrides=["destination.maintenance.keep_snapshots_for=5d"])

    assert places_with(feed.warehouse, ANN) == []


def test_an_archived_file_is_listed(feed):
    feed.set(f'source.after_load {{ action = move, to = "{feed.folder}/done", after = 0 }}')
    feed.send_records("a.json", person(1), person(2, ANN))
    feed.send_records("b.json", person(3))
    feed.run()

    erased = feed.erase("email", ANN)

    assert [file.path for file in erased.files] == [f"file://{feed.folder}/done/a.json"]


def test_a_dry_run_and_a_refusal_at_the_prompt_change_nothing(feed, icefeed, monkeypatch):
    load_ann_everywhere(feed)
    before = stored_files(feed)

    status, printed, _ = icefeed("erase", feed.conf, "email", ANN, "--dry-run")
    assert (status, printed.splitlines()[0]) == (
        3,
        f"Would erase 2 rows, 1 reject and 1 message of the ledger from {feed.name}.",
    )
    answer = io.StringIO("n\ny\n")
    answer.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answer)
    status, _, said = icefeed("erase", feed.conf, "email", ANN)
    assert (status, "This erases 2 rows" in said) == (1, True)
    assert stored_files(feed) == before

    status, printed, said = icefeed("erase", feed.conf, "email", ANN)
    assert (status, ANN in printed + said) == (3, False)
    check_only_ann_is_gone(feed)


def test_a_mistake_is_refused_without_quoting_the_value(feed):
    feed.send_records("a.json", person(1))
    feed.run()

    for arguments, said in [
        ((ANN, "email"), "no such column"),
        (("id", 1, ANN), "Value 2 does not fit 'id'"),
        (("email", " "), "Value 1 is empty"),
        (("email",), "at least one value"),
    ]:
        with pytest.raises(ConfigError, match=said) as refusal:
            feed.erase(*arguments)
        assert ANN not in str(refusal.value)
