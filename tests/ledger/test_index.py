import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icefeed.ledger import keyset
from icefeed.ledger.index import Index
from icefeed.ledger.keys import KEY_COLUMNS
from icefeed.ledger.records import LEDGER_SCHEMA, BatchRecord
from icefeed.ledger.state import State
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile

OLD = SourceFile("s3://b/x/a", 5, 1, "etag-1")
TOUCHED = SourceFile("s3://b/x/a", 5, 2, "etag-1")
CHANGED = SourceFile("s3://b/x/a", 5, 2, "etag-2")
COPIED = SourceFile("s3://b/y/a", 5, 2, "etag-1")
NAMESAKE = SourceFile("s3://b/y/a", 5, 2, "etag-2")


def fate(file, outcome=Outcome.LOADED, filename_only=False, append=False):
    index = Index(filename_only, "append" if append else "skip")
    record = BatchRecord("job", 1, "", False, "", State(), 0, [FileResult(OLD, outcome)])
    index.add(pa.table(record.rows(LEDGER_SCHEMA)))
    choice = index.choose([file, file])
    return "load" if choice.load == [file] else choice.skip.get(file, "known")


@pytest.mark.parametrize(
    ("options", "fates"),
    [
        ({}, ["known", "overwritten", "load", "load"]),
        ({"append": True}, ["known", "load", "load", "load"]),
        ({"filename_only": True}, ["known", "overwritten", "same_name", "same_name"]),
        ({"filename_only": True, "append": True}, ["known", "load", "same_name", "load"]),
        ({"outcome": Outcome.FAILED}, ["known", "load", "load", "load"]),
        ({"outcome": Outcome.EMPTY, "filename_only": True}, ["known", "load", "load", "load"]),
        ({"outcome": Outcome.GONE}, ["load", "load", "load", "load"]),
    ],
)
def test_what_counts_as_the_same_file(options, fates):
    assert [fate(file, **options) for file in (TOUCHED, CHANGED, COPIED, NAMESAKE)] == fates


def test_a_second_version_waits_for_the_outcome_of_the_first():
    choice = Index(False, "skip").choose([OLD, CHANGED])
    assert (choice.load, choice.later) == ([OLD], [CHANGED])


def test_no_file_overtakes_a_waiting_one_when_order_matters():
    files = [OLD, CHANGED, NAMESAKE]
    assert Index(False, "append").choose(files).load == [OLD, NAMESAKE]
    assert Index(False, "append", keeps_order=True).choose(files).later == [CHANGED, NAMESAKE]


PAIRS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=8)


@given(st.lists(PAIRS, max_size=6), PAIRS)
def test_the_key_set_is_a_set_even_when_halves_collide(additions, asked):
    def keys(pairs):
        return np.array(pairs, np.uint64).reshape(-1, 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keyset, "_MOST_RECENT", 7)
        patch.setattr(keyset, "_MOVED_AT_ONCE", 3)
        found = keyset.KeySet()
        for pairs in additions:
            found.add(keys(pairs))
    assert found.contains(keys(asked)) == [any(p in pairs for pairs in additions) for p in asked]


@pytest.mark.parametrize("filename_only", [False, True])
def test_the_index_keeps_under_50_bytes_a_file(filename_only):
    count = 300_000
    noise = np.random.default_rng(0).bytes
    keys = {
        name: pa.Array.from_buffers(pa.binary(16), count, [None, pa.py_buffer(noise(16 * count))])
        for name in KEY_COLUMNS
    }
    rows = pa.table({"outcome": pa.repeat("loaded", count), "reason": pa.nulls(count), **keys})
    index = Index(filename_only, "skip")
    index.add(rows[:1])  # The first call imports modules, which are not the index's bytes.
    tracemalloc.start()
    index.add(rows[1:])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 16 < held / count < 50
