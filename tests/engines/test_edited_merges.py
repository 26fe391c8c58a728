"""Editing a merge's config or renaming its columns overwrites no rows and forgets no deletes."""

import pytest

from icefeed import ConfigError

FIELDS = """source.schema = [
    { name: %s, type: int }, { name: shop, type: int }, { name: %s, type: int }
    { name: note, type: string }
]"""
UPSERT = "destination { mode = upsert, keys = [id], order_by = at }"
DELETES = """destination.delete_when = "note = 'gone'" """


@pytest.fixture
def keyed(feed):
    return feed.set(FIELDS % ("id", "at"), UPSERT)


def load(feed, name, *records, key="id", order="at"):
    rows = (dict(zip((key, "shop", order, "note"), each, strict=True)) for each in records)
    feed.send_records(name, *rows)
    feed.run()


def notes(feed):
    return sorted(row["note"] for row in feed.rows() if not row.get("_Deleted"))


def forget_the_record(feed):
    """Leaves the ledger without a record of the merge, as release 0.2 did."""
    ledger = feed.iceberg("_files")
    (key,) = (key for key in ledger.properties if key.startswith("icefeed.merged-by"))
    ledger.transaction().remove_properties(key).commit_transaction()


def refuse_and_rebuild(feed, cause):
    before = feed.rows()
    with pytest.raises(ConfigError, match=f"{cause}.*icefeed rebuild"):
        feed.run()
    assert feed.rows() == before
    feed.rebuild()


@pytest.mark.parametrize(
    ("first", "edit", "cause"),
    [
        ("destination.mode = history", "destination.mode = upsert", "it is a history"),
        ("destination.keys = [id, shop]", "destination.keys = [id]", r"was \[id, shop\]"),
    ],
)
def test_rows_that_would_share_a_key_need_a_rebuild(keyed, first, edit, cause):
    load(keyed.set(first), "1.json", (1, 1, 1, "a"), (1, 2, 2, "b"))
    refuse_and_rebuild(keyed.set(edit), cause)
    load(keyed, "2.json", (1, 1, 3, "c"))
    assert notes(keyed) == ["c"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("destination.soft_delete = true", "deletes that remove rows"),
        ("destination.keys = [id, shop]", r"keys was \[id\]"),
        ("destination.order_by = shop", "order_by was at"),
    ],
)
def test_deletes_that_could_not_be_read_need_a_rebuild(keyed, edit, cause):
    load(keyed.set(DELETES), "1.json", (1, 1, 1, "a"), (2, 5, 5, "gone"))
    refuse_and_rebuild(keyed.set(edit), cause)
    shop = 2 if "order_by" in edit else 5
    load(keyed, "2.json", (2, shop, 2, "late"), (3, 1, 1, "b"))
    assert notes(keyed) == ["a", "b"]


def test_deletes_stay_in_force_after_renames_of_the_key_and_the_order(keyed):
    load(keyed.set(DELETES), "1.json", (1, 1, 1, "a"), (2, 1, 5, "gone"))
    with keyed.iceberg().update_schema() as change:
        change.rename_column("id", "code")
        change.rename_column("at", "seen")
    keyed.set(FIELDS % ("code", "seen"), "destination { keys = [code], order_by = seen }")
    names = {"key": "code", "order": "seen"}
    load(keyed, "2.json", (2, 1, 2, "late"), (3, 1, 5, "gone"), **names)
    load(keyed, "3.json", (2, 1, 3, "late"), (3, 1, 2, "late"), (4, 1, 1, "b"), **names)
    assert notes(keyed) == ["a", "b"]


def test_an_appended_table_may_be_upserted_and_without_deletes_get_more_keys(feed):
    load(feed.set(FIELDS % ("id", "at")), "1.json", (1, 1, 1, "a"))
    load(feed.set(UPSERT, DELETES), "2.json", (1, 1, 2, "b"))
    feed.set("destination.keys = [id, shop]")
    load(feed, "3.json", (1, 2, 3, "c"), (2, 1, 5, "gone"))
    feed.set("destination.keys = [shop, id]")
    load(feed, "4.json", (2, 1, 2, "late"))
    assert notes(feed) == ["b", "c"]


def test_a_table_that_was_merged_without_a_record_keeps_its_deletes(keyed):
    load(keyed.set(DELETES), "1.json", (1, 1, 1, "a"), (2, 1, 5, "gone"))
    forget_the_record(keyed)
    load(keyed, "2.json", (2, 1, 2, "late"))
    assert notes(keyed) == ["a"]


@pytest.mark.parametrize(
    ("first", "edit", "cause"),
    [
        ("destination.mode = history", "destination.mode = upsert", "it is a history"),
        ("destination.keys = [id, shop]", "destination.keys = [id]", r"was \[id, shop\]"),
        ("destination.order_by = shop", "destination.order_by = at", "order_by was shop"),
    ],
)
def test_without_a_record_the_tables_show_how_they_were_merged(keyed, first, edit, cause):
    load(keyed.set(DELETES, first), "1.json", (1, 1, 1, "a"), (1, 2, 2, "b"), (2, 5, 5, "gone"))
    forget_the_record(keyed)
    keyed.run()
    refuse_and_rebuild(keyed.set(edit), cause)
    load(keyed, "2.json", (2, 5, 1, "late"))
    assert notes(keyed) == ["b"]


def test_files_that_bring_their_own_validity_make_no_history(feed):
    feed.set("source.schema = infer", UPSERT)
    feed.send_records("1.json", {"id": 1, "at": 1, "_valid_from": 1, "_valid_to": 2})
    feed.run()
    forget_the_record(feed)
    feed.send_records("2.json", {"id": 1, "at": 2, "_valid_from": 1, "_valid_to": 3})
    feed.run()
    assert feed.by_id("_valid_to") == {1: 3}


def test_a_job_without_deletes_respects_those_of_another_job(keyed):
    keyed.send_records("1.json", *({"id": id_, "at": 5, "note": "gone"} for id_ in (1, 2)))
    keyed.run(DELETES)
    (keyed.source / "1.json").unlink()
    keyed.set("name = backfill", "source.file.include_existing = true")
    load(keyed, "2.json", (1, 1, 3, "late"), (2, 1, 7, "newer"))
    assert notes(keyed) == ["newer"]
