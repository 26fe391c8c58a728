"""Rules of a field, and checks in SQL."""

import pytest

from icefeed import ConfigError, IcefeedError


def with_field(feed, options):
    return feed.set(f"source.schema = [{{ name: id, type: int }}, {{ name: v, {options} }}]")


def send_values(feed, *values, format_="json"):
    if format_ == "json":
        return feed.send_records("a", *({"id": id_, "v": v} for id_, v in enumerate(values)))
    lines = (f"{id_},{'' if v is None else v}\n" for id_, v in enumerate(values))
    return feed.set("source.file { format = csv, header = true }").write(
        "a", "id,v\n" + "".join(lines)
    )


@pytest.mark.parametrize("format_", ["json", "csv"])
@pytest.mark.parametrize(
    ("options", "good", "bad", "code"),
    [
        ("type: int, min: 0", 0, -1, "min"),
        ("type: bigint, max: 9007199254740992", 2**53, 2**53 + 1, "max"),
        ('type: "decimal(5,2)", min: 0.1, max: 1', 0.1, 0.09, "min"),
        ("type: double, min: 0", 0.0, "NaN", "min"),
        ('type: date, max: "2026-01-05"', "2026-01-05", "2026-01-06", "max"),
        (
            'type: timestamp, min: "2026-01-05 00:00:00"',
            "2026-01-05T00:00:00Z",
            "2026-01-05T00:30:00+01:00",
            "min",
        ),
        ("type: string, one_of: [new, paid]", "paid", "Paid", "one_of"),
        ("type: int, one_of: [1, 2]", 2, 3, "one_of"),
        ('type: string, matches: "[A-Z]{2}|x"', "DE", "DEU", "matches"),
    ],
)
def test_a_value_outside_its_fields_rules_is_a_reject_and_null_is_not(
    feed, format_, options, good, bad, code
):
    send_values(with_field(feed, options), good, bad, None, format_=format_)
    preview = feed.api().preview()
    feed.run()
    assert (feed.ids(), feed.rejects("field", "code")) == ([0, 2], [("v", code)])
    assert (preview.rows["id"].to_pylist(), preview.rejects["code"].to_pylist()) == ([0, 2], [code])


def test_a_file_whose_every_row_breaks_a_rule_is_not_broken_and_retry_loads_it(feed):
    send_values(with_field(feed, "type: int, max: 5"), 6, 9)
    assert feed.run().files[0].outcome == "loaded"
    with_field(feed, "type: int, max: 6").retry()
    assert (feed.ids(), feed.rejects("code")) == ([0], [("max",)])


def test_rules_hold_inside_a_struct_for_a_table_of_others_and_with_rescue(feed):
    send_values(
        with_field(feed, "type: struct, properties: [{ name: n, type: int, min: 1 }]"),
        {"n": 0},
        {"n": 1},
    )
    feed.run()
    assert feed.rejects("field", "code") == [("v.n", "min")]
    feed.set("source { schema = table, bad_rows = rescue, fields = [{ name: id, max: 5 }] }")
    feed.send_records("b", {"id": 6, "v": {"n": 0}})
    feed.run()
    (row,) = (row for row in feed.rows() if row["_rescued_data"])
    assert (row["id"], row["v"], "6" in row["_rescued_data"]) == (None, {"n": 0}, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("type: int, min: low", "min"),
        ("type: int, matches: x", "does not go with the type int"),
        ('type: string, matches: "("', "not a regular expression"),
        ("type: string, one_of: []", "must list the values"),
    ],
)
def test_a_rule_that_makes_no_sense(feed, options, message):
    with pytest.raises(ConfigError, match=message):
        with_field(feed, options).api()


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_row_that_breaks_a_check_is_kept_under_its_name_until_the_rule_changes(feed, caplog):
    with_field(feed, "type: int").set(
        """transform.checks {
          positive = "v >= 0"
          known = "v IN (2, 100)"
          small { sql = "v < 100", otherwise = warn }
        }"""
    )
    send_values(feed, 2, -1, 3, None, 100)
    assert sorted(feed.api().preview(spark=feed.spark).rejects["code"].to_pylist()) == [
        "known",
        "positive",
    ]
    feed.run()
    assert (feed.ids(), feed.rejects("line", "code")) == (
        [0, 3, 4],
        [(2, "positive"), (3, "known")],
    )
    assert feed.ledger("notes") == [(["rows that break the check small: 1 row"],)]
    assert "has loaded, but: rows that break the check small" in caplog.text
    feed.set("transform.checks.known = null").retry()
    assert (feed.ids(), feed.rejects("code")) == ([0, 2, 3, 4], [("positive",)])


@pytest.mark.spark
def test_a_check_sees_the_transforms_columns_and_may_stop_the_job(feed):
    feed.set(
        'transform { sql = "SELECT id, id * 2 AS twice FROM batch", checks.low.otherwise = fail }'
    )
    feed.upload("a", [1, 5])
    with pytest.raises(ConfigError, match=r"transform\.checks\.low"):
        feed.set('transform.checks.low.sql = "note IS NULL"').run()
    with pytest.raises(IcefeedError, match="stops the job: a row breaks the check low"):
        feed.set('transform.checks.low.sql = "twice < 10"').run()
    assert feed.ids() == []


@pytest.mark.both_engines
def test_a_delete_passes_every_check(feed):
    feed.set("transform.checks.named = \"note IS NOT NULL AND note LIKE '__%'\"")
    feed.set("destination { mode = upsert, keys = [id], delete_when = \"note = 'D'\" }")
    feed.send_records(
        "a", {"id": 1, "note": "one"}, {"id": 2, "note": "two"}, {"id": 2, "note": "x"}
    )
    feed.send_records("b", {"id": 1, "note": "D"})
    feed.run()
    assert (feed.by_id("note"), feed.rejects("code")) == ({2: "two"}, [("named",)])
