"""A merge's paths that have loaded in several versions."""

import pytest

_SECOND = b'{"id": 1, "note": "second"}\n'


@pytest.mark.parametrize("third", [_SECOND, b"not JSON\n", b""], ids=["touched", "broken", "empty"])
def test_a_version_that_does_not_load_is_recorded_once(feed, third):
    feed.set("destination { mode = upsert, keys = [id] }", "source.file.on_overwrite = append")
    for seconds, content in enumerate([b'{"id": 1, "note": "first"}\n', _SECOND, third], start=1):
        feed.write("a.json", content, modified=seconds)
        feed.run()

    assert not feed.run().files
    assert feed.verify().differences == []
    assert feed.by_id("note") == {1: "second"}
