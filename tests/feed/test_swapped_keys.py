"""A statement that swaps or shifts keys gives a key to one row before it takes it from another."""

import pytest

from tests.support.changes import PLACEHOLDER, Database, lines

SWAP = [(1, 2, "a"), (2, 1, "b")]


@pytest.fixture(autouse=True)
def following(feed):
    feed.set("source.changes = debezium", "destination.keys = [id]")


def load(feed, *batches):
    for batch in batches:
        feed.write(f"{len(list(feed.source.iterdir())):03}.json", lines(*batch))
        feed.run()


def live_rows(feed):
    assert not feed.rejects("reason")
    return {row["id"]: row["note"] for row in feed.rows()}


@pytest.mark.both_engines
@pytest.mark.parametrize("is_primary", [False, True])
def test_a_swap_and_a_shift_lose_no_row(feed, is_primary):
    database = Database(is_primary)
    load(feed, database.inserts(a=1, b=2) + database.moves(SWAP))
    assert live_rows(feed) == {1: "b", 2: "a"}
    shift = database.moves([(1, 2, "b"), (2, 3, "a")])
    load(feed, shift[: len(shift) // 2], shift[len(shift) // 2 :])
    assert live_rows(feed) == {2: "b", 3: "a"}


@pytest.mark.both_engines
def test_a_late_delete_shows_that_an_insert_had_found_its_key_free(feed):
    database = Database()
    first = database.inserts(a=1)
    late = [database.begin().event("d", 1, "a")]
    short_lived = [database.begin().event("c", 1, "b"), database.event("d", 1, "b")]
    load(feed, first + short_lived, late)
    assert live_rows(feed) == {}


@pytest.mark.parametrize("is_cut", [False, True])
def test_before_images_of_dms_shift_keys_twice(feed, is_cut):
    feed.set("source { changes = dms, file.format = csv }")
    feed.write("LOAD00000001.csv", "id,note\n1,a\n2,b\n")
    moves = ["U,2,a,1", "U,3,b,2", "U,3,a,2", "U,4,b,3"]
    for number, move in enumerate(moves):
        feed.write(f"20260105-10170{number}000.csv", f"Op,id,note,BI_id\n{move}\n")
        if is_cut:
            feed.run()
    feed.run()
    assert live_rows(feed) == {3: "a", 4: "b"}


def test_a_change_that_the_full_load_had_seen_spares_no_later_move(feed):
    feed.set("source { changes = dms, file.format = csv }")
    feed.write("LOAD00000001.csv", "id,note\n2,a\n")
    feed.write("20260105-100000000.csv", "Op,id,note,BI_id\nU,2,a,1\n")
    feed.write("20260105-110000000.csv", "Op,id,note,BI_id\nU,3,a,2\n")
    feed.run()
    assert live_rows(feed) == {3: "a"}


def test_a_new_row_never_gets_the_large_value_of_its_keys_former_row(feed):
    database = Database()
    load(feed, [*database.inserts(a=1), database.begin().event("c", 1, PLACEHOLDER)])
    ((reason,),) = feed.rejects("reason")
    assert "leaves out an unchanged value" in reason


def test_a_swapped_row_keeps_its_own_large_value_in_an_update(feed):
    database = Database()
    swap = database.inserts(a=1, b=2) + database.moves(SWAP)
    load(feed, [*swap, database.begin().event("u", 2, PLACEHOLDER)])
    assert live_rows(feed) == {1: "b", 2: "a"}


@pytest.mark.both_engines
def test_a_late_truncation_shows_that_an_insert_had_found_its_key_free(feed):
    database = Database()
    first = database.inserts(a=1)
    truncation = database.begin().event("t", 1, None) | {"before": None, "after": None}
    short_lived = [database.begin().event("c", 1, "b"), database.event("d", 1, "b")]
    load(feed, first + short_lived + database.inserts(c=2), [truncation])
    assert live_rows(feed) == {2: "c"}


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(("loaded_id", "repeats"), [(2, 1), (1, 2)], ids=["loaded", "resent"])
def test_a_move_that_dms_repeats_spares_no_row_from_the_next(feed, loaded_id, repeats, is_cut):
    feed.set("source { changes = dms, file.format = csv }")
    feed.write("LOAD00000001.csv", f"at,id,note\n2026-01-05 09:59:00,{loaded_id},a\n")
    for minute, move in enumerate([*["2,a,1"] * repeats, "3,b,2"]):
        if is_cut:
            feed.run()
        row = f"U,2026-01-05 10:0{minute}:00,{move}"
        feed.write(f"20260105-100{minute}00000.csv", f"Op,at,id,note,BI_id\n{row}\n")
    feed.run()
    assert live_rows(feed) == {3: "b"}


@pytest.mark.both_engines
@pytest.mark.parametrize("is_primary", [False, True])
def test_a_row_that_the_users_own_order_cannot_spare_is_rejected(feed, is_primary):
    database = Database(is_primary)
    inserts = database.inserts(a=1, b=2)
    load(feed.set("destination.order_by = _source_modified_at"), inserts, database.moves(SWAP))
    assert feed.by_id("note") == {1: "b"}
    ((reason,),) = feed.rejects("reason")
    assert "remove destination.order_by and run `icefeed rebuild`" in reason
    feed.set("destination.order_by = _change_order").rebuild()
    assert live_rows(feed) == {1: "b", 2: "a"}
