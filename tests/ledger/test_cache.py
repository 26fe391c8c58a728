"""A large index is kept on disk. Here two files make it large."""

import re
import shutil

import pytest

from icefeed.errors import IcefeedError
from icefeed.ledger.reader import LedgerReader


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr("icefeed.ledger.cache.MOST_IN_MEMORY", 2)
    monkeypatch.setattr("icefeed.ledger.cache.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def batches_read(monkeypatch):
    """The batches whose files are read from the ledger, and so not taken from the cache."""
    read = []
    keys = LedgerReader.keys

    def recording_keys(self, sizes, void):
        read.extend(sizes)
        return keys(self, sizes, void)

    monkeypatch.setattr(LedgerReader, "keys", recording_keys)
    return read


def load(feed, *ids):
    for id_ in ids:
        feed.upload(str(id_), [id_])
    return feed.run("source.file.max_files_per_trigger = 1")


@pytest.mark.both_formats
def test_a_restart_reads_only_the_latest_batches_and_knows_every_file(feed, batches_read, cache):
    load(feed, 1, 2, 3, 4, 5)
    feed.upload("1", [100])
    load(feed, 6)
    assert batches_read == [5]
    assert (feed.ids(), feed.verify().differences) == ([1, 2, 3, 4, 5, 6], [])
    assert ("1", "overwritten") in feed.ledger("file", "reason")
    assert len(list(cache.rglob("*.keys"))) <= 4


def test_the_state_and_the_void_batches_outlive_a_restart(feed, crash_at, short_grace):
    feed.upload("1", [1])
    crash_at("after_ledger", feed)
    load(feed, 2)
    result = feed.run()
    assert (result.file_count, feed.ids(), feed.verify().differences) == (0, [1, 2], [])
    assert [(one.outcome, one.files) for one in feed.status().outcomes] == [("loaded", 2)]


def test_replaced_content_may_come_back_after_a_restart(feed):
    feed.set("source.file.on_overwrite = replace", "destination.lineage = true")
    for id_, modified in ((1, 1000), (2, 2000), (1, 1000)):
        feed.upload("a", [id_], modified)
        load(feed, 10 * id_, 100 * id_)
    assert feed.ids() == [1, 10, 20, 100, 200]


@pytest.mark.parametrize("harm", ["lost", "cut off", "garbled", "not writable"])
def test_a_cache_that_is_of_no_use_costs_only_time(feed, cache, harm, caplog):
    load(feed, 1, 2)
    if harm in ("lost", "not writable"):
        shutil.rmtree(cache)
    if harm == "not writable":
        cache.touch()
    for path in cache.rglob({"cut off": "*.keys", "garbled": "*.json"}.get(harm, "none")):
        path.write_bytes(path.read_bytes()[:-1])
    load(feed, 3, 4)
    load(feed, 5)
    assert feed.ids() == [1, 2, 3, 4, 5]
    assert ("XDG_CACHE_HOME" in caplog.text) == (harm == "not writable")


def zeroed(data):
    return bytes(len(data))


def one_bit_changed(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def without_its_runs(data):
    """Blanks out the list of key files. What is left is valid JSON of the same length."""
    return re.sub(rb'\[\\?"[^"]*keys[^]]*]', lambda run: b" " * len(run[0]), data)


@pytest.mark.parametrize(
    ("files", "harm"),
    [("*.keys", zeroed), ("*.keys", one_bit_changed), ("*.json", without_its_runs)],
)
def test_a_damaged_cache_of_the_right_length_is_made_again(feed, cache, batches_read, files, harm):
    load(feed, 1, 2)
    for path in cache.rglob(files):
        path.write_bytes(harm(path.read_bytes()))
    load(feed, 3)
    assert (feed.ids(), batches_read) == ([1, 2, 3], [1, 2])
    load(feed)
    assert (feed.ids(), batches_read) == ([1, 2, 3], [1, 2, 3])


def test_damage_under_a_running_job_stops_it_and_the_next_start_goes_on(feed, cache, at):
    def damage():
        for path in cache.rglob("*.keys"):
            path.write_bytes(zeroed(path.read_bytes()))

    load(feed, 1, 2)
    at("after_rows", damage)
    with pytest.raises(IcefeedError, match=r"index is damaged.*Start the job again"):
        load(feed, 3, 4, 5)
    load(feed)
    assert feed.ids() == [1, 2, 3, 4, 5]


def test_a_cache_of_batches_that_the_tables_no_longer_have_is_not_believed(feed, cache):
    load(feed, 1)
    shutil.copytree(feed.warehouse, backup := feed.folder / "backup")
    load(feed, 2)
    shutil.copytree(cache, stale := feed.folder / "stale")
    shutil.rmtree(feed.warehouse)
    backup.rename(feed.warehouse)
    (feed.source / "2").rename(aside := feed.folder / "2")
    load(feed, 3)
    shutil.rmtree(cache)
    stale.rename(cache)
    aside.rename(feed.source / "2")
    load(feed)
    assert feed.ids() == [1, 2, 3]
