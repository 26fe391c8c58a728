"""What writers of Spark's kind say of their folders: which parts they have committed, and whether
it is a table.

A task that fails or is repeated leaves parts behind, whose rows other parts hold too.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from icefeed.config.schemes import cloud_of
from icefeed.discovery.paths.folder import table_as_source_error
from icefeed.errors import AccessDenied, FileGone, NoBucket, TransientError
from icefeed.formats.bytes import streams
from icefeed.formats.file_rules import table_at
from icefeed.logs import log
from icefeed.storage.files import SourceFile, is_local, local_path
from icefeed.storage.store import Store

_TRANSACTION = re.compile(r"part-.*?-tid-(\d+)-")
_SINK_LOG = re.compile(r"(\d+)(\.compact)?")
_PATH = re.compile(rb'"path":"(?:[^"]*/)?([^"/]*)"')
_PARALLEL_LOOKS = 32


class SparkOutputLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        # For a stream's folder and a part that it has not committed, the last batch searched.
        self._searched: dict[tuple[str, str], int] = {}

    def uncommitted(self, files: Iterable[SourceFile]) -> set[SourceFile]:
        of_databricks, of_streams = defaultdict(list), defaultdict(list)
        for file in (file for file in files if file.name.startswith("part-")):
            folder = file.url.rpartition("/")[0]
            if _TRANSACTION.match(file.name):
                of_databricks[folder].append(file)
            else:
                of_streams[folder].append(file)
        return {
            *(f for folder, parts in of_databricks.items() for f in self._not_added(folder, parts)),
            *self._not_logged_by_any(of_streams),
        }

    def check_not_in_a_table(self, root: str, is_listed: bool) -> None:
        """A listing itself sees a table at or below its root."""
        root = root.rstrip("/")
        levels = _levels(root)
        folders = {*levels, levels[-1].removesuffix("/data")}
        if is_listed:
            folders.discard(root)
        for folder in sorted(folders):
            for name in ("_delta_log", ".hoodie", "metadata") if folder.count("/") > 1 else ():
                for file in self._files(f"{folder}/{name}"):
                    for table in table_at(file.url).items():
                        raise table_as_source_error(*table)

    def _not_added(self, folder: str, parts: list[SourceFile]) -> Iterator[SourceFile]:
        markers = {f.name: f for f in self._files(folder) if f.url.startswith(f"{folder}/_")}
        added, removed = set[str](), set[str]()
        for name in (name for name in markers if name.startswith("_committed_")):
            try:
                commit = json.loads(b"".join(self._blocks(markers[name])))
            except ValueError:
                continue  # It is still being written, so its parts wait.
            added.update(commit.get("added", ()))
            removed.update(commit.get("removed", ()))
        for part in parts:
            id_ = _TRANSACTION.findall(part.name)[0]
            # Old markers are cleared away, together with the parts that they did not name.
            is_known = markers.keys() & {f"_started_{id_}", f"_committed_{id_}"}
            if part.name in removed or (is_known and part.name not in added):
                yield part

    def _not_logged_by_any(self, by_folder: dict[str, list[SourceFile]]) -> Iterator[SourceFile]:
        """Holds each part against the nearest stream's log, in its folder or above it."""
        levels = list({level for folder in by_folder for level in _levels(folder)})
        with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
            logs = dict(zip(levels, pool.map(self._sink_log, levels), strict=True))
        by_stream: dict[str, list[SourceFile]] = defaultdict(list)
        for folder, parts in by_folder.items():
            by_stream[next((one for one in _levels(folder) if logs[one] is not None), "")] += parts
        for stream, parts in by_stream.items():
            if stream:
                yield from self._not_logged(stream, logs[stream] or {}, parts)

    def _sink_log(self, folder: str) -> dict[int, SourceFile] | None:
        """Returns the files of a stream's log by batch, or None if no stream writes there."""
        files = list(self._files(f"{folder}/_spark_metadata"))
        if not (files or _is_local_folder(f"{folder}/_spark_metadata")):
            return None
        return {int(found[1]): f for f in files if (found := _SINK_LOG.fullmatch(f.name))}

    def _not_logged(
        self, stream: str, logs: dict[int, SourceFile], parts: list[SourceFile]
    ) -> list[SourceFile]:
        left = {part.name for part in parts}
        searched = min(self._searched.pop((stream, part.url), -1) for part in parts)
        for batch in sorted((batch for batch in logs if batch > searched), reverse=True):
            for lines in streams.whole_lines(self._blocks(logs[batch])):
                left.difference_update(unquote(name.decode()) for name in _PATH.findall(lines))
            if not left or logs[batch].name.endswith(".compact"):  # That has all earlier ones.
                break
        parts = [part for part in parts if part.name in left]
        self._searched |= {(stream, part.url): max(logs, default=-1) for part in parts}
        return parts

    def _files(self, folder: str) -> Iterator[SourceFile]:
        if is_local(folder) and not _is_local_folder(folder):
            return
        try:
            yield from self._store.list(f"{folder}/", lambda url: url == folder)
        except (AccessDenied, NoBucket) as denial:
            log.info("Whether a writer has left markers there is not known. %s", denial)

    def _blocks(self, file: SourceFile) -> Iterator[bytes]:
        try:
            with self._store.open(file) as stream:
                yield from streams.raw_blocks(stream)
        except FileGone as change:
            raise TransientError(
                f"Cannot read {file.url}: {change}.", cloud_of(file.url) or "disk"
            ) from change


def _levels(folder: str) -> list[str]:
    """Returns the folder and those above it of which it may be a partition, the nearest first."""
    levels = [folder]
    while "=" in levels[-1].rpartition("/")[2]:
        levels.append(levels[-1].rpartition("/")[0])
    return levels


def _is_local_folder(url: str) -> bool:
    return is_local(url) and os.path.isdir(local_path(url))
