"""Finds a full load that DMS has written again, and the files that it makes obsolete.

A load sorts before every change. So a change from before the new load would undo its values, and
a part of the old load that the new one lacks would bring back deleted rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from icefeed.discovery.paths.folder import is_in
from icefeed.feed.feed import OpenFeed
from icefeed.feed.file_filter import is_part_of_full_load
from icefeed.feed.originals import has_content_of
from icefeed.ledger.entries import Entry
from icefeed.ledger.skips import OVERWRITTEN
from icefeed.storage.files import SourceFile


@dataclass(frozen=True)
class NewFullLoad:
    """What a rebuild reads first, and what it leaves out."""

    parts: Sequence[SourceFile] = ()
    """The parts that have new content at a known path."""
    obsolete: Sequence[Entry] = ()
    """The loaded versions that those parts replace, or that were written before the load began."""
    unresolved: Sequence[Entry] = ()
    """The files from before the load that have failed or were skipped."""
    starts: Mapping[str, int] = field(default_factory=dict)
    """The time at which the load began, for each folder that has a new one."""


def find_new_full_load(feed: OpenFeed, loaded: Sequence[Entry]) -> NewFullLoad:
    """Compares the source with the versions that have loaded. Each folder has a load of its own."""
    unresolved = feed.trouble.unresolved()
    skipped = [entry for entry in unresolved if entry.result.reason == OVERWRITTEN]
    files = (entry.file for entry in (*loaded, *skipped))
    known = {file.url: file for file in files if is_part_of_full_load(file, feed.settings)}
    present, _ = feed.look_up(known.values(), retimed=set(known.values()))
    entry_by_url = {entry.file.url: entry for entry in loaded}

    def is_new(file: SourceFile) -> bool:
        entry = entry_by_url.get(file.url)
        if entry is None:
            return True
        is_same_version = entry.file.identity == file.identity
        return not (is_same_version or has_content_of(entry, file, feed.source.store))

    parts = list(filter(is_new, present))
    if not parts:
        return NewFullLoad()

    # A part may have been written again with the same content, and then cleared away.
    versions = [*(entry.file for entry in feed.ledger.entries().latest_at(known)), *present]
    versions.sort(key=lambda file: file.modified_micros)
    written = {file.url: file.modified_micros for file in versions}
    rewritten = {file.url for file in parts}
    starts = {}
    for folder in {_folder(url) for url in rewritten}:
        first_part = min(url for url in known if _folder(url) == folder)
        starts[folder] = written[first_part]

    def is_older(file: SourceFile) -> bool:
        micros = written.get(file.url, file.modified_micros)
        return any(micros < start and is_in(file.url, top) for top, start in starts.items())

    return NewFullLoad(
        parts,
        obsolete=[e for e in loaded if is_older(e.file) or e.file.url in rewritten],
        unresolved=[e for e in unresolved if is_older(e.file) and e.file.url not in rewritten],
        starts=starts,
    )


def _folder(url: str) -> str:
    return url.rpartition("/")[0]
