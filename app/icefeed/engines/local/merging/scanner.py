"""Chooses the data files that a merge must read, and has the workers scan them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from pyiceberg import manifest

from icefeed.engines.local.manifests import value_bounds
from icefeed.engines.local.merging.key_filter import KeyFilter
from icefeed.engines.local.merging.scanning import FileShare, Scan, spool_stored_rows
from icefeed.engines.local.merging.spool import Spool
from icefeed.feed.engine import Engine
from icefeed.schema.types import Field
from icefeed.storage.store import Stores
from icefeed.tables.iceberg.reading import TableFile

Files = Mapping[TableFile, manifest.DataFile]
"""A table's data files, with their entries in its manifests. A file's number is its place here."""

_ROWS_PER_SHARE = 1_000_000
# What opening a file costs, in rows that could have been read meanwhile.
_OPENING_ROWS = 20_000
_FEWEST_TASK_ROWS = 1_000_000
_MOST_TASK_ROWS = 20_000_000


def with_possible_keys(files: Files, key_filter: KeyFilter, key_fields: Sequence[Field]) -> Files:
    """Returns the files whose statistics allow them to hold one of the filter's keys."""
    fields = [field for field in key_fields if field.name in key_filter.spans]
    return {
        file: entry
        for file, entry in files.items()
        if key_filter.may_be_within({field.name: value_bounds(entry, field) for field in fields})
    }


def scan_files(engine: Engine, scan: Scan, files: Files, stores: Stores, folder: Path) -> Spool:
    """Spools the wanted rows of these files."""
    tasks = _pack(list(_weighed_shares(files)), engine.cores)
    spools = engine.map(partial(spool_stored_rows, scan, stores, folder), tasks)
    return Spool.joined(scan.schema, spools)


def _weighed_shares(files: Files) -> Iterator[tuple[FileShare, int]]:
    """Yields each file in as many shares as are worth it, with what each costs to read, in rows."""
    for number, (file, entry) in enumerate(files.items()):
        row_groups = len(entry.split_offsets or ())
        count = max(min(row_groups, math.ceil(entry.record_count / _ROWS_PER_SHARE)), 1)
        for share in range(count):
            yield FileShare(file, number, share, count), entry.record_count // count + _OPENING_ROWS


def _pack(shares: Sequence[tuple[FileShare, int]], cores: int) -> list[list[FileShare]]:
    """Cuts the shares into tasks of about equal weight that keep all cores busy."""
    total = sum(weight for _, weight in shares)
    waves = math.ceil(total / (cores * _MOST_TASK_ROWS))
    task_count = max(min(waves * cores, total // _FEWEST_TASK_ROWS), 1)
    tasks: dict[int, list[FileShare]] = {}
    weight_before = 0
    for share, weight in shares:
        tasks.setdefault((weight_before + weight // 2) * task_count // total, []).append(share)
        weight_before += weight
    return list(tasks.values())
