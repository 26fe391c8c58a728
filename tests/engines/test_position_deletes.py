"""The local engine removes stored rows with position deletes, or by writing their files again."""

import pytest

from tests.support.local_changes import (
    COPY_ON_WRITE,
    MERGE_ON_READ,
    check_totals,
    delete_files,
    notes,
    opened,
    upsert,
)


def loaded(feed, *settings, ids=range(6)):
    feed.set(*settings).send_records("a", *notes("old", *ids))
    feed.run()
    return opened(feed)


@pytest.mark.parametrize(
    ("settings", "positions"),
    [
        ([MERGE_ON_READ], [3]),
        ([COPY_ON_WRITE], []),
        ([], []),
        ([MERGE_ON_READ, "destination.properties.format-version = 1"], []),
    ],
)
def test_only_a_table_that_merges_on_read_gets_a_delete_file_and_only_one(
    feed, settings, positions
):
    table = loaded(feed, *settings)
    upsert(table, notes("new", 1, 9))
    upsert(table, notes("newer", 2), without=[4])
    assert feed.by_id("note") == {0: "old", 1: "new", 2: "newer", 3: "old", 5: "old", 9: "new"}
    assert (delete_files(feed), table.row_counts()) == (positions, {None: 6})
    check_totals(feed)
