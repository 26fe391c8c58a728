"""The peak memory of each Python worker while the job loads one very large file."""

import base64
import gzip
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.bench.memory import peak_of_workers_mb
from tests.support.feed import Feed
from tests.support.processes import Processes

FILE_BYTES = int(float(sys.argv[1]) * 10**9) if len(sys.argv) > 1 else 5 * 10**9
BLOCK_ROWS = 20_000
LIMIT_MB = 1000


def rows_of(block):
    """Random notes, so that neither the gzip file nor the table's files shrink much."""
    noise = base64.b64encode(np.random.default_rng(block).bytes(BLOCK_ROWS * 360))
    return [
        b'{"id": %d, "note": "%s"}' % (block * BLOCK_ROWS + n, noise[n * 480 : (n + 1) * 480])
        for n in range(BLOCK_ROWS)
    ]


def gzipped_lines(block):
    return gzip.compress(b"\n".join(rows_of(block)) + b"\n", compresslevel=1)


def array_items(block):
    return (b"," if block else b"[") + b",".join(rows_of(block))


def write(path, make_block, ending):
    blocks = 0
    with path.open("wb") as file, ThreadPoolExecutor(2) as pool:
        while file.tell() < FILE_BYTES:
            file.writelines(pool.map(make_block, range(blocks, blocks + 4)))
            blocks += 4
        file.write(ending)
    return blocks * BLOCK_ROWS


def main():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true")
    cases = {"lines, gzipped": (gzipped_lines, b""), "one array": (array_items, b"]")}
    for name, (make_block, ending) in cases.items():
        with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
            feed = Feed(Path(folder))
            rows = write(feed.source / "large", make_block, ending)
            driver = processes.icefeed("run", feed.conf, "--once")
            peak = peak_of_workers_mb(driver)
            driver.succeed()
            ids = feed.iceberg().scan(selected_fields=("id",)).to_arrow()["id"].to_numpy()
            assert np.array_equal(np.sort(ids), np.arange(rows))
            assert peak > 0, "no worker was seen"
            size = (feed.source / "large").stat().st_size / 10**9
            print(
                f"{name}: {size:.1f} GB, {rows:,} rows; largest worker {peak:,} MB, "
                f"{peak / LIMIT_MB:.2f} of the limit",
                flush=True,
            )


if __name__ == "__main__":
    main()
