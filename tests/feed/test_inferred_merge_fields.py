"""Inference gives a key a type that keeps rows apart, and `order_by` one that sorts them."""

import pytest


@pytest.fixture(autouse=True)
def upserting(feed):
    feed.set("source { schema = infer, file { format = csv, header = true } }")
    feed.set("destination { mode = upsert, keys = [id] }")


def test_keys_that_are_one_number_and_two_texts_stay_apart(feed):
    feed.write("1.csv", "id,note\n1.1,a\n1.2,b\n")
    feed.run()
    feed.write("2.csv", "id,note\n1.10,c\n")
    feed.run()
    assert feed.by_id("note") == {"1.1": "a", "1.2": "b", "1.10": "c"}


def test_a_rebuild_keeps_keys_apart_that_have_outgrown_whole_numbers(feed):
    feed.write("1.csv", "id,note\n1,a\n")
    feed.run()
    feed.write("2.csv", "id,note\n1.1,b\n1.10,c\n")
    feed.run()
    feed.rebuild()
    assert feed.by_id("note") == {"1": "a", "1.1": "b", "1.10": "c"}


def test_a_key_that_is_declared_a_number_is_compared_as_one(feed):
    feed.write("1.csv", "id,note\n1.1,a\n1.10,b\n")
    feed.run("source.fields = [{ name: id, type: double, exact: true }]")
    assert feed.by_id("note") == {1.1: "b"}
