"""Text, workbooks, XML and whole files, from the config to the table."""

import json
from datetime import date
from decimal import Decimal

import pytest

from icefeed import ConfigError
from tests.support.processes import ROOT
from tests.support.workbooks import workbook

EXAMPLES = {
    "app-log": ("message", ["done", "order 17 failed\n  at checkout.pay\n  at main", "started"]),
    "fixed-width": ("balance", [Decimal("-15.25"), 7, Decimal("120.50")]),
    "workbook": ("valid_from", [date(2026, 1, 5), date(2026, 1, 5), date(2026, 1, 6)]),
    "xml": ("title", ["Anvils & Hammers", "Buckets", "Crowbars"]),
    "whole-files": ("size", [15, 15, 15]),
}
SAMPLES = {
    "text": ("001 Al     5\n002 Bo    70\n003 Cy   100\n", {"_c0": "002", "_c1": "Bo", "_c2": 70}),
    "log": ("08:00:01 INFO a, b\n08:00:02 WARN c d\n", {"value": "08:00:02 WARN c d"}),
    "xlsx": (
        workbook(
            [["Notes"]],
            Data=[["Title"], ["Id", "Day"], [1, "#N/A"], [2, date(2026, 1, 5)], [3, None]],
        ),
        {"Id": 3, "Day": None},
    ),
    "xml": (
        '<a><head x="1"/><list><r id="1"><t>x</t><t>y</t><p u="g">1.5</p></r>'
        '<r id="2"><t>z</t><p>2</p></r></list></a>',
        {"id": 2, "t": ["z"], "p": {"u": None, "value": 2.0}},
    ),
    "binary": (b"%PDF-1.7\n\xff", {"size": 10}),
}


@pytest.mark.both_engines
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_loads(feed, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    feed.set("source.schema = null", (ROOT / "conf" / f"{name}.conf").read_text())
    result = feed.set(f"destination.table = {feed.table}").run()
    column, expected = EXAMPLES[name]
    assert (sorted(row[column] for row in feed.rows()), result.set_aside) == (expected, False)


@pytest.mark.parametrize("kind", SAMPLES)
def test_init_writes_a_config_that_reads_the_files(icefeed, lone_feed, kind):
    content, row = SAMPLES[kind]
    lone_feed.write("a", content)
    status, out, err = icefeed("init", lone_feed.source)
    assert status == 0, err
    lone_feed.conf.write_text(out)
    rows = [
        json.loads(line) for line in icefeed("preview", lone_feed.conf, "--json")[1].splitlines()
    ]
    assert {key: rows[min(1, len(rows) - 1)][key] for key in row} == row


def test_init_on_one_invoice_a_file_keeps_its_number_and_total(icefeed, lone_feed):
    lines = "<line><no>1</no></line><line><no>2</no></line>"
    for number in ("007", "008"):
        text = f'<invoice no="{number}">{lines}<total cur="EUR">1.10</total></invoice>'
        lone_feed.write(f"{number}.xml", text)
    lone_feed.conf.write_text(icefeed("init", lone_feed.source)[1])
    out = icefeed("preview", lone_feed.conf, "--json")[1]
    assert [json.loads(line) for line in out.splitlines()] == [
        {"no": line, "file_no": number, "cur": "EUR", "total": "1.10"}
        for number in ("007", "008")
        for line in (1, 2)
    ]


@pytest.mark.parametrize(
    ("settings", "content"),
    [
        ("format = text, text.widths = [12, 4]", f"1{'a':>15}\n{2**32:<12}   b\n"),
        ("format = xlsx", workbook([["id", "note"], [1, "a"], [2**32, "b"]])),
        ("format = xml, xml.row_tag = r", f'<r id="1" note="a"/>\n<r id="{2**32}" note="b"/>'),
    ],
    ids=["text", "xlsx", "xml"],
)
def test_a_reject_is_retried_without_its_file(feed, settings, content):
    path = feed.set(f"source.file {{ {settings} }}").write("a", content)
    feed.run()
    path.unlink()
    feed.set("source.schema = [{ name: id, type: bigint }, { name: note, type: string }]").retry()
    assert (feed.by_id("note"), feed.rejects("line")) == ({1: "a", 2**32: "b"}, [])


def test_a_whole_file_keeps_its_bytes_up_to_a_size(feed):
    feed.set("source { schema = null, file.format = binary }")
    files = {"a.zip": workbook([[1]]), "empty": b""}
    for name, content in files.items():
        feed.write(name, content, modified=1000)
    with feed.write("large", b"").open("wb") as large:
        large.truncate(65 * 1024**2)
    assert "over 64 MB" in feed.run().files[-1].error
    found = {
        r["path"]: (r["content"], r["size"], r["modified_at"].timestamp()) for r in feed.rows()
    }
    assert found == {
        f"file://{feed.source}/{n}": (data, len(data), 1000) for n, data in files.items()
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("source.file.format = xml", "xml.row_tag is missing"),
        ("source.file.text.multiline = true", "multiline needs a pattern"),
        ("source.file.text.pattern = x", "needs a named group"),
        ('source.schema = [{ name: a, type: int, from: "$.a" }]', "records_path"),
        ("source.schema = [{ name: a, type: int, round: true }]", "only goes with a decimal"),
        ("source.file.format = xlsx", r"needs the library \w+.*\[xlsx\]"),
        ("source.file { format = xml, xml.row_tag = r }", r"needs the library lxml.*\[xml\]"),
    ],
)
def test_what_is_lacking_is_named(feed, settings, message, monkeypatch):
    monkeypatch.setattr("icefeed.extras.find_spec", lambda _name: None)
    with pytest.raises(ConfigError, match=message):
        feed.set(settings).run()
