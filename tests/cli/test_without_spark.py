import gzip
import json
from itertools import product

import pytest

from icefeed.cli.main import submitted
from tests.support.feed import lines_of
from tests.support.processes import ROOT
from tests.support.writing import written


def rows(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("conf", sorted(ROOT.glob("conf/*.conf")), ids=lambda path: path.name)
def test_each_example_previews_without_rejects(icefeed, monkeypatch, conf):
    monkeypatch.chdir(ROOT)
    status, out, err = icefeed("preview", conf, "--json", "--records")
    warnings = [line for line in err.splitlines() if "WARNING" in line]
    assert (status, [w for w in warnings if "trailer" not in w and "title" not in w]) == (0, [])
    assert len(rows(out)) >= 3


@pytest.mark.parametrize("command", ["run", "check", "preview"])
def test_a_config_mistake_is_reported_before_spark_starts(icefeed, lone_feed, command):
    status, out, err = icefeed(command, lone_feed.conf, "--set", "a=1", "--set", "source.file.b=2")
    assert (status, out) == (2, "")
    assert "has 2 mistakes:\n  source.file.b: unknown key" in err


def test_under_spark_submit_the_command_and_the_config_may_be_left_out(icefeed, monkeypatch):
    monkeypatch.setenv("ICEFEED_CONFIG", "/no/such.conf")
    for arguments in ([], ["--once"], ["check"]):
        status, _, err = icefeed(*arguments, entry=submitted)
        assert (status, err) == (
            2,
            "Cannot read the config /no/such.conf: No such file or directory.\n",
        )


def test_a_missing_source_is_reported_before_spark_starts(icefeed, lone_feed):
    lone_feed.source.rmdir()
    status, _, err = icefeed("run", lone_feed.conf)
    assert status == 1
    assert f"{lone_feed.source} does not exist" in err


def test_only_run_creates_the_catalog(icefeed, lone_feed):
    lone_feed.upload("a", [1])
    status, out, _ = icefeed("check", lone_feed.conf, "--connect")
    assert status == 0
    assert "can be listed and read" in out
    assert "the first run creates it" in out
    assert icefeed("preview", lone_feed.conf)[0] == 0
    status, _, err = icefeed("sql", lone_feed.conf, "SELECT 1")
    assert (status, err[:22]) == (1, "There is no catalog at")
    assert not lone_feed.warehouse.exists()


def test_check_connect_reports_source_and_catalog_together(icefeed, lone_feed):
    lone_feed.set("source.schema = table").source.rmdir()
    status, _, err = icefeed("check", lone_feed.conf, "--connect")
    assert status == 1
    assert [line.split(":")[0] for line in err.splitlines()[1:]] == ["  source", "  catalog"]


def test_preview_shows_what_would_be_set_aside_and_why(icefeed, lone_feed):
    lone_feed.upload("a", [1, "x", 2], modified=1)
    lone_feed.write("b", gzip.compress(lines_of(range(100, 999)).encode())[:-9])
    status, out, err = icefeed("preview", lone_feed.conf, "--json")
    assert (status, [row["id"] for row in rows(out)]) == (3, [1, 2])
    assert "/a, line 2, field id: 'x' is not a number." in err
    assert "/b failed: the gzip data is cut off" in err


def test_preview_takes_files_and_a_limit(icefeed, lone_feed):
    lone_feed.upload("other", [0])
    files = [lone_feed.upload("x[1].tmp", [1, 2]), lone_feed.upload("y", range(3, 99))]
    _, out, _ = icefeed("preview", lone_feed.conf, *files, "--json", "--limit", 3)
    assert [row["id"] for row in rows(out)] == [1, 2, 3]
    assert len(icefeed("preview", lone_feed.conf)[1].splitlines()) == 2 + 20


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_files_text_reaches_the_terminal_as_text(icefeed, lone_feed, flags):
    lone_feed.write("a", json.dumps({"id": 1, "note": "[red]\x1b[2J\x9b"}))
    _, out, _ = icefeed("preview", lone_feed.conf, *flags)
    assert "[red]" in out
    assert not {"\x1b", "\x9b"} & set(out)


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("Order ID,null,zip\n1,2.5,00123\n", {"Order ID": 1, "null": 2.5, "zip": "00123"}),
        (
            '{"a":{"b":[{"c":true}]},"d":"2026-01-05"}',
            {"a": {"b": [{"c": True}]}, "d": "2026-01-05"},
        ),
        (
            "Umsatz\n\nOrt;Preis;Tag;ok\nKöln;1.234;03.04.2026;yes\n".encode("cp1252")
            + b"Bonn;2,5;13.04.2026;no\n",
            {"Ort": "Köln", "Preis": 1234, "Tag": "2026-04-03", "ok": True},
        ),
        ('a,b\n"1,234",03/04/2026\n', {"a": "1,234", "b": "03/04/2026"}),
        ("a,b\n1,4/13/2026 1:05 PM\n2,\n", {"a": 1, "b": "2026-04-13T13:05:00"}),
        ("ip,n\n192.168.100.200,NULL\n10.100.100.100,1", {"ip": "192.168.100.200", "n": None}),
        ("город,n\nПривет для жителей города,1".encode("cp1251"), None),  # noqa: RUF001
        ('a,a,"b\n c"\n1,2,3', {"a": 1, "a_1": 2, "b c": 3}),
        ('{"Records": [{"id": 1}]}', {"id": 1}),
        (written([{"id": 1, "tags": ["a"]}], "avro"), {"id": 1, "tags": ["a"]}),
    ],
    ids=range(10),
)
def test_init_prints_a_config_that_reads_its_sample(icefeed, lone_feed, content, row):
    lone_feed.write("a", content)
    lone_feed.conf.write_text(icefeed("init", lone_feed.source)[1])
    status, out, _ = icefeed("preview", lone_feed.conf, "--json")
    assert status == 0
    assert rows(out)[0] == row if row else "encoding = " in lone_feed.conf.read_text()


def test_init_decides_once_what_a_later_file_leaves_in_doubt(icefeed, lone_feed):
    lone_feed.write("a", "weight;day\n2,5;13/04/2026\n")
    lone_feed.conf.write_text(icefeed("init", lone_feed.source)[1])
    later = lone_feed.write("b", "weight;day\n1,234;03/04/2026\n")
    _, out, _ = icefeed("preview", lone_feed.conf, later, "--json")
    assert rows(out) == [{"weight": 1.234, "day": "2026-04-03"}]


def test_preview_shows_the_columns_that_would_be_added_or_rescued(icefeed, lone_feed):
    lone_feed.write("a", '{"id": 1, "more": {"n": 2}}')
    for mode, column in (
        ("add", {"more": {"n": 2}}),
        ("rescue", {"_rescued_data": '{"more":{"n":2}}'}),
    ):
        _, out, _ = icefeed(
            "preview", lone_feed.conf, "--json", "--set", f"source.new_fields={mode}"
        )
        assert rows(out) == [{"id": 1, "note": None} | column]


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        *product(["reload", "undo"], [[], ["a", "--rolled-back"]], ["Give either files or"]),
        *product(["reload", "undo"], [[""]], ["An argument is empty"]),
        ("reload", ["a"], "Set destination.lineage to true"),
        ("reload", ["a", "--set=destination.mode=upsert", "--set=destination.keys=id"], "upsert"),
        ("retry", ["--whole"], "name the delivery"),
    ],
)
def test_files_are_taken_back_only_when_named_and_traceable(
    icefeed, lone_feed, command, words, message
):
    status, _, err = icefeed(command, lone_feed.conf, *words)
    assert status == 2
    assert message in err


def test_before_the_first_run_the_questions_have_answers_and_create_nothing(icefeed, lone_feed):
    feed = lone_feed
    feed.upload("dt=1/a", [1])
    status, out, _ = icefeed("explain", feed.conf, "a", "--json")
    assert (status, json.loads(out)["state"]) == (0, "waiting")
    assert json.loads(icefeed("status", feed.conf, "--json")[1])["backlog"]["files"] == 1
    assert icefeed("verify", feed.conf)[0] == 1
    assert f"`icefeed run {feed.conf}` creates it" in icefeed("retry", feed.conf)[2]
    assert "does not exist" in icefeed("adopt", feed.conf, feed.folder / "nowhere")[2]
    assert not feed.warehouse.exists()


def test_a_mounted_config_need_not_be_named(icefeed, lone_feed, monkeypatch):
    monkeypatch.setenv("ICEFEED_CONFIG", str(lone_feed.conf))
    lone_feed.upload("a", [1])
    lone_feed.upload("b", [2])
    assert "backlog     1 file" in icefeed("status", "a")[1]
    assert "It waits" in icefeed("explain", "b")[1]


@pytest.mark.parametrize(
    ("command", "words", "advice"),
    [
        ("status", ["--since", "yesterday"], "Or give a duration"),
        ("verify", [""], "An argument is empty"),
        ("explain", [], "Name one file"),
        ("adopt", [], "either a checkpoint, --before or --tables"),
        ("adopt", ["checkpoint", "--before", "1d"], "either a checkpoint, --before or --tables"),
        ("adopt", ["hdfs://host/checkpoint"], "Copy it to a folder"),
        ("run", ["--set", "metrics.port=99999"], "less than 65536"),
    ],
)
def test_a_mistaken_command_says_what_to_give(icefeed, lone_feed, command, words, advice):
    status, _, err = icefeed(command, lone_feed.conf, *words)
    assert status == 2
    assert advice in err
