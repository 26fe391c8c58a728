"""Debezium's events: values that they leave out, and truncations."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from icefeed.formats.changes.orders import INCOMPLETE, sortable
from icefeed.formats.changes.placeholders import PLACEHOLDER
from icefeed.merge.rules import MergeRules
from tests.support.merging import MergedTable
from tests.support.reading import schema_of

LARGE = ("body", "blob")
SCHEMA = schema_of(id="int", n="int", body="string", blob="string", _change_order="string")


def replica(rows=()):
    written, order = list(SCHEMA.by_name), ["_change_order"]
    rules = MergeRules(
        "upsert", SCHEMA, written, ["id"], order, removes_rows=True, changes="debezium"
    )
    return MergedTable(rules, rows=rows)


def order_at(time):
    return f"t|{sortable(time)}| a1"


def event(time, id_=1, **values):
    is_incomplete = PLACEHOLDER in values.values()
    order = order_at(time) + (INCOMPLETE if is_incomplete else "")
    return {"id": id_, "n": time, "_change_order": order} | values


def values_by_id(table):
    assert len({row["id"] for row in table.rows}) == len(table.rows)
    return {row["id"]: (row["n"], row["body"], row["blob"]) for row in table.rows}


def workload(dice):
    """Returns a database's events, the times of its truncations, and its final rows."""
    events, truncations, rows = [], [], {}
    for time in range(1, 400):
        id_ = dice.randrange(25)
        if dice.random() < 0.005:
            truncations.append(time)
            rows.clear()
        elif id_ in rows and dice.random() < 0.15:
            events.append(event(time, id_, op="D"))
            del rows[id_]
        else:
            old = rows.get(id_)
            new = {n: f"{n}{time}" for n in LARGE if not old or dice.random() < 0.3}
            events.append(event(time, id_, **dict.fromkeys(LARGE, PLACEHOLDER) | new))
            rows[id_] = (old or {}) | new | {"n": time}
    return events, truncations, {id_: (r["n"], r["body"], r["blob"]) for id_, r in rows.items()}


@pytest.mark.parametrize("seed", range(30))
def test_a_replica_equals_its_database_in_whatever_order_the_events_come(seed):
    dice, table = random.Random(seed), replica()
    events, truncations, expected = workload(dice)
    spans = list(pairwise([0, *sorted(dice.sample(range(1, 400), 9)), 400]))
    rejects, truncated_at = [], 0
    for start, end in dice.sample(spans, len(spans)):
        batch = [one for one in events if start <= one["n"] < end]
        latest = max((time for time in truncations if start <= time < end), default=0)
        is_truncating = latest > truncated_at
        truncated_at = max(truncated_at, latest)
        truncation = {"truncated_at": order_at(truncated_at) if truncated_at else None}
        refused = table.load(batch, is_truncating=is_truncating, **truncation)
        rejects += [batch[index] for index in refused]
        assert PLACEHOLDER not in str(values_by_id(table))
    table.rules = replace(table.rules, **truncation)
    table.retry(rejects)
    assert values_by_id(table) == expected


def test_a_late_event_brings_the_value_that_a_newer_one_left_out():
    table = replica()
    table.load([event(1, body="first", blob="only")])
    table.load([event(3, body=PLACEHOLDER, blob=PLACEHOLDER)])
    assert not table.load([event(2, body="second", blob=PLACEHOLDER)])
    assert values_by_id(table) == {1: (3, "second", "only")}
    assert not table.load([event(1, body="first", blob="only")])
    assert values_by_id(table) == {1: (3, "second", "only")}


def test_a_late_event_is_refused_if_the_row_does_not_tell_where_its_kept_value_is_from():
    table = replica([event(3, body="first") | {"_change_order": order_at(3) + INCOMPLETE}])
    refused = table.load([event(2, body="second")])
    assert "may have left out its values" in refused[0]
    assert values_by_id(table) == {1: (3, "first", None)}
