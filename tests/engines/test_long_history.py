"""A long history is not read again for each commit and expiry."""

from pathlib import Path

from icefeed.storage.local import LocalStore


def test_a_running_job_keeps_the_manifest_lists_that_it_has_read(feed, monkeypatch):
    feed.set("destination { mode = upsert, keys = [id], maintenance.max_snapshots = 5 }")
    feed.set("source.file.max_files_per_trigger = 1")
    read = []
    original = LocalStore.read

    def note_and_read(store, url, *rest):
        read.append(url)
        return original(store, url, *rest)

    monkeypatch.setattr(LocalStore, "read", note_and_read)
    monkeypatch.setattr("icefeed.feed.upkeep.BATCHES_A_ROUND", 4)
    for number in range(12):
        feed.upload(f"{number:02}", [0, number])
    feed.run()
    assert feed.ids() == [*range(12)]
    lists = [url for url in read if Path(url).name.startswith("snap-")]
    assert len(lists) >= 12
    # Upkeep's thread and the job's own may both be the first to ask for a list.
    assert max(map(lists.count, lists)) <= 2
