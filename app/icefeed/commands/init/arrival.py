"""What `icefeed init` finds out about how files arrive: in marked folders, and as full exports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from icefeed.config.settings import DeliverySettings
from icefeed.discovery.deliveries.grouping import DeliveryLayout, rank
from icefeed.errors import BrokenFile, FileGone
from icefeed.feed.source import Source
from icefeed.formats.isolation import read_apart
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_COMPARED_ROWS = 2000
_FEWEST_REPEATED_ROWS = 2


@dataclass(frozen=True)
class Arrival:
    folder: str | None = None
    """The glob of the folders that are marked with `_SUCCESS`."""
    is_dated: bool = False
    """Whether the files lie in folders that are named after a day or a partition."""
    repeats_rows: bool = False
    """Whether the newest folder or file has most of the rows of the one before it."""


def arrival_of(source: Source, files: Sequence[SourceFile], in_files: Struct) -> Arrival:
    """`in_files` are the fields that the files themselves hold, without those of their paths."""
    root = source.selection.root.rstrip("/")
    steps = {file: file.url.removeprefix(root).split("/")[1:-1] for file in files}
    depth = min(map(_dated_depth, steps.values()), default=0)
    folder = _marked_folder(source, list(steps.values()), depth)
    depth = folder.count("/") + 1 if folder else depth
    groups = defaultdict(list)
    for file in files:
        if file.size:
            groups["/".join(steps[file][:depth]) or file.url].append(file)
    newest = [groups[name][0] for name in sorted(groups, key=rank)[-2:]]
    return Arrival(folder, depth > 0, len(newest) == 2 and _repeats(source, in_files, *newest))


def is_a_name(folder: str) -> bool:
    """Whether it may name a table, since it names neither a partition nor a date."""
    return "=" not in folder and not folder[:1].isdigit()


def _dated_depth(steps: Sequence[str]) -> int:
    return next((at for at, step in enumerate(steps) if is_a_name(step)), len(steps))


def _marked_folder(source: Source, paths: Sequence[Sequence[str]], most_depth: int) -> str | None:
    """The glob of the folders that all have `_SUCCESS`, though the newest may still lack it."""
    listed = source.selection.listed
    if listed is None or listed.source != listed.root.rstrip("/"):
        return None
    globs = []
    for depth in range(most_depth):
        keys = {path[depth].partition("=")[0] if "=" in path[depth] else "" for path in paths}
        globs.append(f"{keys.pop()}=*" if len(keys) == 1 and "" not in keys else "*")
        folder = "/".join(globs)
        deliveries = (
            DeliveryLayout(listed, DeliverySettings(folder=folder)).find(source.store).deliveries
        )
        if deliveries and all(one.marker for one in deliveries[:-1] or deliveries):
            return folder
    return None


def _repeats(source: Source, fields: Struct, older: SourceFile, newer: SourceFile) -> bool:
    if not fields.fields:
        return False
    plan = source.plan(fields)
    try:
        before, after = (
            read_apart(plan.options.format, partial(_first_rows, file, source.stores, plan))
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
