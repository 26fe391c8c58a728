"""A Spark task merges its stream in chunks of bounded size, and never divides a key."""

import numpy as np
import pyarrow as pa

from icefeed.engines.spark.merging.tasks import HASH, chunks


def test_every_line_is_in_one_chunk_with_all_others_of_its_key():
    hashes = np.sort([*np.random.default_rng(0).integers(-200, 200, 1000), *[7] * 100])
    lines = pa.table({HASH: hashes, "id": np.arange(len(hashes))})
    cut = list(chunks(iter(lines.to_batches(10)), size_bytes=30 * 16))
    assert pa.concat_tables(cut) == lines
    keys_by_chunk = [set(chunk[HASH].to_pylist()) for chunk in cut]
    assert sum(map(len, keys_by_chunk)) == len(set(hashes))
    assert max(len(c) for c, keys in zip(cut, keys_by_chunk, strict=True) if 7 not in keys) < 50
