import json
import re

import pytest


@pytest.fixture
def loaded(feed):
    feed.upload("a", [1])
    feed.run()
    return feed


@pytest.mark.with_sql
def test_sql_prints_rows_as_json(icefeed, loaded):
    query = f"SELECT id, id, '${{x}}' AS text, DATE '2026-01-05' AS day FROM {loaded.table}"
    status, out, _ = icefeed("sql", loaded.conf, query, "--json")
    assert (status, json.loads(out)) == (
        0,
        {"id": 1, "id_2": 1, "text": "${x}", "day": "2026-01-05"},
    )


@pytest.mark.with_sql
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
    assert icefeed("undo", feed.conf, "[c]")[:2] == (
        0,
        f"Undid 1 file.\n{feed.source.as_uri()}/c\n",
    )
    status, out, _ = icefeed("maintain", feed.conf)
    assert (status, out.count(" fewer, ")) == (0, 3)
    assert (feed.ids(), feed.rejected_ids(), len(feed.data_files())) == ([1, 2], ["bad"], 1)


def test_preview_takes_the_tables_schema(icefeed, loaded):
    _, out, _ = icefeed("preview", loaded.conf, "--set", "source.schema=table", "--json")
    assert json.loads(out) == {"id": 1, "note": None}


def test_a_bad_row_is_found_explained_and_retried(icefeed, loaded):
    feed = loaded
    feed.upload("b", [2, 2**40])
    feed.run()
    feed.upload("c", [3])
    status, out, _ = icefeed("status", feed.conf)
    assert status == 0
    for line in (
        r"last batch +2 \(load\)",
        r"last error .*/b: 1 reject; line 2",
        "backlog +1 file",
    ):
        assert re.search(line, out)
    assert re.search(r"loaded +2 +\d+ +2 +1 +0", out)
    out = icefeed("explain", feed.conf, "b")[1]
    assert f"1 row, 1 reject. `icefeed retry {feed.conf}`" in out
    assert str(2**40) in out
    status, out, _ = icefeed("verify", feed.conf)
    assert (status, out.splitlines()[-1]) == (1, "1 difference.")
    assert icefeed("retry", feed.conf)[0] == 3

    feed.set("source.schema = [{ name: id, type: bigint }]")
    status, out, _ = icefeed("retry", feed.conf, "b", "--json")
    assert (status, json.loads(out)["rows"]) == (0, 1)
    assert "No file or rejected row" in icefeed("retry", feed.conf)[1]
    status, out, _ = icefeed("adopt", feed.conf, "--before", "2999-01-01", "--json")
    assert (status, json.loads(out)) == (0, {"files": 1, "known_files": 2})
    status, out, _ = icefeed("verify", feed.conf, "--json")
    assert (status, json.loads(out)["unverified_files"]) == (0, 1)
    assert (
        json.loads(icefeed("status", feed.conf, "--since", "1h", "--json")[1])["last_error"] is None
    )


@pytest.mark.with_sql
def test_text_from_files_stays_text_in_every_command(icefeed, loaded):
    feed = loaded.set("destination.lineage = true", "source.new_fields = add")
    text = (
        "x'); DROP TABLE t; --`${env:HOME}\"[bold]\\\x1b[2J\x9b\r\n2026-01-05T00:00:00Z INFO forged"
    )
    column = 'it\'s `a` ${b} "c"'
    path = feed.send_records(text, {"id": 2, column: text}, {"id": text, text: 1})
    feed.write(f"{text}.failed", text)
    feed.run()
    assert feed.by_id(column, "_source_file")[2] == (text, f"file://{path}")

    commands = [("status",), ("explain", path), ("explain", "*.failed"), ("verify",), ("retry",)]
    commands += [(*command, "--json") for command in commands]
    commands += [("sql", f"SELECT * FROM {feed.table}"), ("preview",), ("reload", path)]
    shown = ""
    for command, *words in [*commands, ("undo", path)]:
        status, out, err = icefeed(command, feed.conf, *words)
        assert status in (0, 3), err
        shown += out + err
    assert "${env:HOME}" in shown
    assert "[bold]" in shown
    assert not re.search(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|^2026-01-05T00:00:00Z", shown, re.MULTILINE
    )
    assert (feed.ids(), feed.rows("_rejects")) == ([1], [])
