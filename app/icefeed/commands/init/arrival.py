"""Finds out how files arrive: whether in folders marked with `_SUCCESS`, or as full exports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from icefeed.config.settings import DeliverySettings
from icefeed.discovery.deliveries.grouping import DeliveryLayout, natural_order
from icefeed.errors import BrokenFile, FileGone
from icefeed.feed.source import Source
from icefeed.formats.isolation import read_isolated
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_COMPARED_ROWS = 2000
_FEWEST_REPEATED_ROWS = 2


@dataclass(frozen=True)
class Arrival:
    """What the files' folders and rows show about how they are delivered."""

    folder: str | None = None
    """The glob of the folders that are marked with `_SUCCESS`."""
    is_dated: bool = False
    """Whether the files lie in folders that are named after a day or a partition."""
    repeats_rows: bool = False
    """Whether the newest folder or file has most of the rows of the one before it."""


def find_arrival(source: Source, files: Sequence[SourceFile], in_files: Struct) -> Arrival:
    """Looks at the files' folders, and compares the rows of the two newest folders or files.

    `in_files` are the fields that the files themselves hold, without those of their paths.
    """
    root = source.selection.root.rstrip("/")
    folders_of = {file: file.url.removeprefix(root).split("/")[1:-1] for file in files}
    depth = min(map(_dated_depth, folders_of.values()), default=0)
    glob = _delivery_glob(source, list(folders_of.values()), depth)
    if glob:
        depth = glob.count("/") + 1
    groups = defaultdict(list)
    for file in files:
        if file.size:
            groups["/".join(folders_of[file][:depth]) or file.url].append(file)
    newest = [groups[name][0] for name in sorted(groups, key=natural_order)[-2:]]
    repeats_rows = len(newest) == 2 and _repeats_rows(source, in_files, *newest)
    return Arrival(glob, is_dated=depth > 0, repeats_rows=repeats_rows)


def may_name_a_table(folder: str) -> bool:
    """Whether the folder's name is neither that of a partition nor a date."""
    return "=" not in folder and not folder[:1].isdigit()


def _dated_depth(folders: Sequence[str]) -> int:
    """Counts how many of a path's first folders name a partition or a date."""
    named = (depth for depth, folder in enumerate(folders) if may_name_a_table(folder))
    return next(named, len(folders))


def _delivery_glob(source: Source, paths: Sequence[Sequence[str]], most_depth: int) -> str | None:
    """Returns the glob of the folders that all have `_SUCCESS`, though the newest may lack it."""
    listed = source.selection.listed
    if listed is None or listed.source != listed.root.rstrip("/"):
        return None
    globs = []
    for depth in range(most_depth):
        keys = {path[depth].partition("=")[0] if "=" in path[depth] else "" for path in paths}
        globs.append(f"{keys.pop()}=*" if len(keys) == 1 and "" not in keys else "*")
        folder = "/".join(globs)
        layout = DeliveryLayout(listed, DeliverySettings(folder=folder))
        deliveries = layout.find(source.store).deliveries
        must_be_marked = deliveries[:-1] or deliveries
        if deliveries and all(delivery.success_file for delivery in must_be_marked):
            return folder
    return None


def _repeats_rows(source: Source, fields: Struct, older: SourceFile, newer: SourceFile) -> bool:
    """Whether at least half of the older file's first rows are among the newer one's."""
    if not fields.fields:
        return False
    plan = source.plan(fields)
    try:
        before, after = (
            read_isolated(plan.options.format, partial(_first_rows, file, source.stores, plan))
            for file in (older, newer)
        )
    except (BrokenFile, FileGone):
        return False  # Sampling has said so.
    if len(set(before)) < len(before):
        return False  # Rows that repeat within a file show nothing.
    repeated = len(set(before) & set(after))
    return repeated >= _FEWEST_REPEATED_ROWS and 2 * repeated >= len(before)


def _first_rows(file: SourceFile, stores: Stores, plan: ReadPlan) -> list[str]:
    rows: list[str] = []
    with stores(file.url).open(file) as stream:
        for part in Reader(plan).parts(Piece(file), stream, Findings()):
            rows += map(repr, part.rows.slice(0, _COMPARED_ROWS - len(rows)).to_pylist())
            if len(rows) >= _COMPARED_ROWS:
                break
    return rows
