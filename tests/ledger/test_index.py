import tempfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from icefeed.ledger import keyset
from icefeed.ledger.index import Index
from icefeed.ledger.records import LEDGER_SCHEMA, BatchRecord
from icefeed.ledger.state import State
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

OLD = SourceFile("s3://b/x/a", 5, 1, "etag-1")
TOUCHED = SourceFile("s3://b/x/a", 5, 2, "etag-1")
CHANGED = SourceFile("s3://b/x/a", 5, 2, "etag-2")
COPIED = SourceFile("s3://b/y/a", 5, 2, "etag-1")
NAMESAKE = SourceFile("s3://b/y/a", 5, 2, "etag-2")


def fate(file, outcome=Outcome.LOADED, filename_only=False, append=False):
    """Returns what becomes of the file, once the ledger has OLD with this outcome."""
    index = Index(filename_only, "append" if append else "skip")
    record = BatchRecord("job", 1, "", False, "", State(), 0, [FileResult(OLD, outcome)])
    index.add(pa.table(record.rows(LEDGER_SCHEMA)))
    decision = index.choose([file, file])
    return "load" if decision.load == [file] else decision.skip.get(file, "known")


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
    decision = Index(False, "skip").choose([OLD, CHANGED])
    assert (decision.load, decision.later) == ([OLD], [CHANGED])


def test_no_file_overtakes_a_waiting_one_when_order_matters():
    files = [OLD, CHANGED, NAMESAKE]
    assert Index(False, "append").choose(files).load == [OLD, NAMESAKE]
    assert Index(False, "append", keeps_order=True).choose(files).later == [CHANGED, NAMESAKE]


HALVES = st.sampled_from([0, 1, 2**62, 2**63, 2**63 + 1, 2**64 - 1])
PAIRS = st.lists(st.tuples(HALVES, st.sampled_from([0xA1A2A3, 0xB1B2B3, 0xC1C2C3])), max_size=8)


@given(st.lists(st.tuples(PAIRS, st.booleans()), max_size=8), PAIRS)
def test_the_key_set_is_a_set_even_when_halves_collide_or_lie_on_disk(steps, asked):
    def keys(pairs):
        return np.array(pairs, np.uint64).reshape(-1, 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keyset, "_PAGE_KEYS", 2)
        patch.setattr(keyset, "_MERGED_AT_ONCE", 3)
        patch.setattr(keyset.os, "fsync", int)
        found = keyset.KeySet()
        for pairs, spills in steps:
            found.add(keys(pairs))
            if spills:
                found.spill(tempfile.TemporaryFile)
        assert found.contains(keys(asked)) == [any(p in s for s, _ in steps) for p in asked]


def test_on_disk_a_key_takes_a_tenth_of_a_byte_of_memory_and_there_are_few_files():
    found, noise = keyset.KeySet(), np.random.default_rng(0).bytes
    tracemalloc.start()
    for _ in range(50):
        found.add(last := keyset.keys_from_bytes(noise(16 * 20_000)))
        found.spill(tempfile.TemporaryFile)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (held - last.nbytes) / 1_000_000 < 0.1
    assert len(found.runs) <= 5
    assert all(found.contains(last))
    assert not any(found.contains(last + np.uint64(1)))
