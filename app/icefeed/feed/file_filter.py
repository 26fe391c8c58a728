"""Decides which of the files that the ledger lacks are read, and records the others."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from icefeed.config.schemes import cloud_of
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder, is_in
from icefeed.feed.batch import Recorder
from icefeed.feed.originals import has_content_of
from icefeed.feed.removal import WITHOUT_LINEAGE, Removal, RowGate
from icefeed.feed.source import Source
from icefeed.ledger.entries import Entry
from icefeed.ledger.index import FileDecision
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import (
    EXISTING,
    LOSSES,
    MOVED,
    OVERWRITTEN,
    PUT_ASIDE,
    SKIPS,
    UNCHANGED,
    UNCOMMITTED,
)
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

OUT_OF_ORDER = "out_of_order"
_LATE = (
    "it is older than a file that was merged already, whose rows it could overwrite. Set "
    "destination.order_by, or upload it again if it is to win; then run `icefeed retry`"
)
_OWN_COPY = "it is the copy of a loaded file, which source.after_load has moved there"
# After this, a commit is only looked for at the job's start.
_AWAITED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class FilteredFiles:
    """What is to become of some files that the ledger lacks."""

    load: list[SourceFile]
    later: list[SourceFile]
    """Their fate depends on that of a file in `load`."""
    unread: list[FileResult]
    """The ledger's rows for those that are not read."""
    replaced: list[Entry]
    """What the new content of `load` takes the place of."""
    removal: Removal


class FileFilter:
    """For a load and for `retry` alike."""

    def __init__(
        self, settings: Settings, source: Source, ledger: Ledger, recorder: Recorder, gate: RowGate
    ) -> None:
        self._replaces = settings.source.file.on_overwrite == "replace"
        self._gate = gate
        self._source = source
        self._ledger = ledger
        self._recorder = recorder
        self._uncommitted: set[SourceFile] | None = None

    def choose(self, files: Sequence[SourceFile]) -> FilteredFiles:
        index = self._ledger.index
        reasons = self._source.left_out(files)
        waiting = [file for file, why in reasons.items() if why == UNCOMMITTED]
        if self._uncommitted is not None:
            self._uncommitted.update(waiting)
        known = set(waiting).difference(index.unrecorded(waiting))
        unread = [
            FileResult(f, Outcome.SKIPPED, why) for f, why in reasons.items() if f not in known
        ]
        files = [file for file in files if file not in reasons]
        repeats = self._own_copies(files)
        repeats |= self.repeats([file for file in files if file not in repeats])
        repeats |= self._left_behind([file for file in files if file not in repeats])
        choice = index.by_path([file for file in files if file not in repeats])
        self._admit_where_nothing_stands(choice)
        successors = self._successors(choice.replacing)
        proof = self._gate.prove(successors)
        stuck = [file for file in choice.load if file.url in proof.doubts]
        replaced = [entry for entry in successors if entry.file.url not in proof.doubts]
        choice.load = [file for file in choice.load if file.url not in proof.doubts]
        unread += [_cannot_replace(file, proof.doubts[file.url]) for file in stuck]
        newest = self._recorder.state().newest_merged_micros or 0
        late = [file for file in choice.load if file.modified_micros < newest]
        choice.load = [file for file in choice.load if file.modified_micros >= newest]
        unread += repeats.values()
        unread += [FileResult(file, Outcome.SKIPPED, why) for file, why in choice.skip.items()]
        unread += [FileResult(file, Outcome.FAILED, OUT_OF_ORDER, _LATE) for file in late]
        return FilteredFiles(choice.load, choice.later, unread, replaced, proof.removal(successors))

    def _own_copies(self, files: Sequence[SourceFile]) -> dict[SourceFile, FileResult]:
        """Those in an archive that the job has filled, and that the config no longer keeps out."""
        root = self._source.selection.root
        archives = [to for _, to in self._ledger.state.archives if not is_in(root, to)]
        return {
            file: FileResult(file, Outcome.SKIPPED, MOVED, _OWN_COPY)
            for file in files
            if any(is_in(file.url, archive) for archive in archives)
        }

    def _left_behind(self, files: Sequence[SourceFile]) -> dict[SourceFile, FileResult]:
        """New content that is to replace rows, which name the file's place before a move."""
        twins = self._twins(files) if self._replaces else {}
        by_url = {twin.url: file for twin, file in twins.items() if self.was_left_behind(twin.url)}
        rows = {}
        for entry in self._ledger.entries().of_paths(by_url) if by_url else []:
            if entry.result.outcome in (Outcome.LOADED, Outcome.ADOPTED):
                file, why = by_url[entry.file.url], why_not_replaced_after_move(entry.file.url)
                rows[file] = FileResult(file, Outcome.SKIPPED, OVERWRITTEN, why)
        return rows

    def _admit_where_nothing_stands(self, choice: FileDecision) -> None:
        """The index still holds a path whose rows a rollback has removed."""
        skipped = {file.url: file for file, why in choice.skip.items() if why == OVERWRITTEN}
        entries = self._ledger.entries().of_paths(skipped) if skipped else []
        lost = {entry.file.url for entry in entries if entry.is_lost}
        held = {e.file.url for e in entries if e.stands or e.result.reason == MOVED}
        for url in sorted(lost - held):
            del choice.skip[skipped[url]]
            choice.load.append(skipped[url])

    def _successors(self, replacing: Sequence[SourceFile]) -> dict[Entry, SourceFile]:
        """The entries whose rows this new content is to replace, each with that content."""
        by_url = {file.url: file for file in replacing}
        entries = self._ledger.entries().of_paths(by_url) if by_url else []
        return {entry: by_url[entry.file.url] for entry in entries if entry.stands}

    def committed_since(self, most: int) -> list[SourceFile]:
        """Parts that were recorded as uncommitted. No listing or event offers them again."""
        if (waiting := self._uncommitted) is None:
            entries = (
                self._ledger.entries().uncommitted() if self._ledger.index.has_uncommitted else []
            )
            waiting = {entry.file for entry in entries}
        still = self._source.spark_output.uncommitted(waiting)
        ready = sorted(waiting - still, key=lambda file: (file.modified_micros, file.url))
        oldest_micros = (time.time() - _AWAITED_SECONDS) * 1e6
        self._uncommitted = {
            *ready[most:],
            *(f for f in still if f.modified_micros > oldest_micros),
        }
        return ready[:most]

    def former_roots(self) -> list[str]:
        """The folders that the job has listed before its path changed."""
        selection, sources = self._source.selection, self._recorder.state().former_sources
        if not selection.listed:
            return []
        roots = (
            Folder(s, ()).root.rstrip("/") for s in sources if cloud_of(s) or s.startswith("file:")
        )
        return [root for root in roots if root != selection.root.rstrip("/")]

    def moved_to(self, url: str) -> str:
        """The file's place below the present path, if it was recorded under an earlier one."""
        for former in self.former_roots():
            if is_in(url, former):
                return self._source.selection.root.rstrip("/") + url[len(former) :]
        return url

    def _twins(self, files: Sequence[SourceFile]) -> dict[SourceFile, SourceFile]:
        """The files as they would be called under each earlier path, each with the real one."""
        root = self._source.selection.root.rstrip("/")
        return {
            replace(file, url=former + file.url[len(root) :]): file
            for former in self.former_roots()
            for file in files
            if is_in(file.url, root)
        }

    def was_left_behind(self, url: str) -> bool:
        """Then the same file under the present path has an entry of its own."""
        roots = self.former_roots()
        return any(is_in(url, root) for root in roots) and not is_in(
            url, self._source.selection.root
        )

    def repeats(self, files: Sequence[SourceFile]) -> dict[SourceFile, FileResult]:
        """Those that were only touched or sent again, or have moved with the source path."""
        index = self._ledger.index
        twins = {file: file for file in index.at_known_paths(files)}
        if self.former_roots():
            there = self._twins([file for file in index.unrecorded(files) if file not in twins])
            recorded = there.keys() - index.unrecorded(list(there))
            twins |= {twin: there[twin] for twin in {*index.at_known_paths(list(there)), *recorded}}
        if not twins:
            return {}
        entries = self._ledger.entries().of_paths(twin.url for twin in twins)
        entries = self._ledger.entries().in_order_of_arrival(entries)
        last = {e.file.url: e for e in entries if e.stands or e.result.reason == MOVED}
        versions = {entry.file.identity: entry for entry in entries}
        repeats = {}
        for twin, file in twins.items():
            entry = versions.get(twin.identity) if twin != file else None
            entry = entry or last.get(twin.url)
            if entry and not self._is_same(file, entry):
                # What follows this content is new, even if it is the old again.
                last.pop(twin.url, None)
            elif entry and (repeat := _as_repeat(file, entry)):
                repeats[file] = repeat
        return repeats

    def _is_same(self, file: SourceFile, entry: Entry) -> bool:
        # `retry` offers a recorded version again, and so does a merge whose content has returned.
        if file.identity == entry.file.identity and entry.result.checksum is None:
            return False
        return has_content_of(entry, file, self._source.store)


def repeat_row(file: SourceFile, entry: Entry) -> FileResult:
    """The ledger's row for a file whose content the entry stands for."""
    if entry.file.url == file.url:
        return FileResult(file, Outcome.SKIPPED, UNCHANGED)
    where = f"{SKIPS[MOVED]}, as {entry.file.url}"
    return FileResult(file, Outcome.SKIPPED, MOVED, where, checksum=entry.result.checksum)


def _as_repeat(file: SourceFile, entry: Entry) -> FileResult | None:
    """None if the earlier entry has no rows to double, so that the file is simply read."""
    old = entry.result
    if entry.file.url != file.url:
        if old.outcome in (Outcome.FAILED, Outcome.GONE) or old.reason == UNCOMMITTED:
            return None
        if old.reason in (EXISTING, PUT_ASIDE, *LOSSES):
            return replace(old, file=file)
    return repeat_row(file, entry)


def why_not_replaced_after_move(url: str) -> str:
    """Why new content does not replace rows that loaded under an earlier source path."""
    return (
        f"its rows were loaded from another path, as {url}. If they are to go, name that in "
        "`icefeed undo`, and run `icefeed retry`. If they are to stay, send it under another name"
    )


def _cannot_replace(file: SourceFile, doubt: str) -> FileResult:
    error = f"it cannot replace its rows, as it {doubt}"
    if doubt == WITHOUT_LINEAGE:
        error += ". `icefeed rebuild` loads it in their place"
    return FileResult(file, Outcome.SKIPPED, OVERWRITTEN, error)
