import json
from contextlib import nullcontext

import pytest


@pytest.fixture
def loaded(feed, monkeypatch):
    """The commands are given the shared session, in place of one of their own."""
    for module in ("session", "inspection"):
        monkeypatch.setattr(
            f"icefeed.job.{module}.open_session", lambda _: nullcontext(feed.session)
        )
    feed.upload("a", [1])
    feed.run()
    return feed


def test_sql_prints_rows_as_json(icefeed, loaded):
    query = f"SELECT id, id, '${{x}}' AS text, DATE '2026-01-05' AS day FROM {loaded.table}"
    status, out, _ = icefeed("sql", loaded.conf, query, "--json")
    assert (status, json.loads(out)) == (
        0,
        {"id": 1, "id_2": 1, "text": "${x}", "day": "2026-01-05"},
    )


def test_sql_runs_statements_and_explains_mistakes(icefeed, loaded):
    assert icefeed("sql", loaded.conf, f"DELETE FROM {loaded.table} WHERE id = 1")[:2] == (0, "")
    assert loaded.ids() == []
    status, _, err = icefeed("sql", loaded.conf, "SELECT nope")
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith("The query failed: [UNRESOLVED_COLUMN")


def test_check_connect_holds_the_config_against_the_table(icefeed, loaded):
    assert "its last batch is 1" in icefeed("check", loaded.conf, "--connect")[1]
    loaded.set("source.schema += { name: more, type: int }")
    assert "the next run will add 'more' (int)" in icefeed("check", loaded.conf, "--connect")[1]
    assert loaded.iceberg().schema().column_names == ["id", "note"]
    loaded.set("source.schema = [{ name: id, type: date }]")
    status, _, err = icefeed("check", loaded.conf, "--connect")
    assert status == 1
    assert "'id' is date in the config but int in the table" in err


def test_reload_undo_and_maintain_say_what_they_did(icefeed, loaded):
    feed = loaded.set("destination.lineage = true")
    feed.upload("b", [2, "bad"])
    feed.upload("c", [3])
    feed.run()
    assert icefeed("reload", feed.conf, "b")[:2] == (3, "Reloaded 1 file: 1 row, 1 reject.\n")
    assert icefeed("undo", feed.conf, "[c]")[:2] == (0, "Undid 1 file.\n")
    status, out, _ = icefeed("maintain", feed.conf)
    assert (status, out.count(" fewer, ")) == (0, 3)
    assert (feed.ids(), feed.rejected_ids(), len(feed.data_files())) == ([1, 2], ["bad"], 1)


def test_preview_takes_the_tables_schema(icefeed, loaded):
    _, out, _ = icefeed("preview", loaded.conf, "--set", "source.schema=table", "--json")
    assert json.loads(out) == {"id": 1, "note": None}
