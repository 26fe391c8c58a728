"""Reads what Spark and similar writers leave beside their output.

That tells which parts they have committed, and whether a folder is a table. A task that fails or is
repeated leaves uncommitted parts behind, whose rows other parts hold too.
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
from icefeed.storage.store import NoSuchPath, Store

# Databricks names each part after its transaction.
_TRANSACTION = re.compile(r"part-.*?-tid-(\d+)-")
# The names of the files in a stream's `_spark_metadata`, and a part's name in one of them.
_SINK_LOG = re.compile(r"(\d+)(\.compact)?")
_PATH = re.compile(rb'"path":"(?:[^"]*/)?([^"/]*)"')
_TABLE_METADATA_FOLDERS = ("_delta_log", ".hoodie", "metadata")
_PARALLEL_LOOKS = 32


class SparkOutputLog:
    """Asks Databricks' commit files, and the log of a Spark stream, which parts are committed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_searched: dict[tuple[str, str], int] = {}
        """The last batch that was searched for an uncommitted part, by stream's folder and URL."""

    def uncommitted(self, files: Iterable[SourceFile]) -> set[SourceFile]:
        """Returns those of the files that are parts which their writer has not committed."""
        databricks_parts = defaultdict(list)
        other_parts = defaultdict(list)
        for file in files:
            if not file.name.startswith("part-"):
                continue
            folder = file.url.rpartition("/")[0]
            if _TRANSACTION.match(file.name):
                databricks_parts[folder].append(file)
            else:
                other_parts[folder].append(file)
        uncommitted: set[SourceFile] = set()
        for folder, parts in databricks_parts.items():
            uncommitted.update(self._uncommitted_by_databricks(folder, parts))
        uncommitted.update(self._uncommitted_by_streams(other_parts))
        return uncommitted

    def check_not_in_a_table(self, root: str, is_listed: bool) -> None:
        """Raises if the folder is a table, or a partition or the data folder of one.

        If the folder `is_listed`, the listing itself sees a table at or below it.
        """
        root = root.rstrip("/")
        levels = _partition_levels(root)
        folders = {*levels, levels[-1].removesuffix("/data")}
        if is_listed:
            folders.discard(root)
        for folder in sorted(folders):
            if folder.count("/") > 1:  # Otherwise it is only a URL's scheme.
                self._check_not_a_table(folder)

    def _check_not_a_table(self, folder: str) -> None:
        for name in _TABLE_METADATA_FOLDERS:
            for file in self._files(f"{folder}/{name}"):
                if tables := table_at(file.url):
                    table, kind = tables.popitem()
                    raise table_as_source_error(table, kind)

    def _uncommitted_by_databricks(
        self, folder: str, parts: list[SourceFile]
    ) -> Iterator[SourceFile]:
        """Yields the parts that the folder's `_committed_` files have removed, or not added."""
        commit_files = {f.name: f for f in self._files(folder) if f.url.startswith(f"{folder}/_")}
        added: set[str] = set()
        removed: set[str] = set()
        for name, file in commit_files.items():
            if not name.startswith("_committed_"):
                continue
            try:
                commit = json.loads(b"".join(self._blocks(file)))
            except ValueError:
                continue  # It is still being written, so its parts wait.
            added.update(commit.get("added", ()))
            removed.update(commit.get("removed", ()))
        for part in parts:
            id_ = _TRANSACTION.findall(part.name)[0]
            # Old commit files are cleared away, together with the parts that they did not name.
            is_known = f"_started_{id_}" in commit_files or f"_committed_{id_}" in commit_files
            if part.name in removed or (is_known and part.name not in added):
                yield part

    def _uncommitted_by_streams(
        self, by_folder: dict[str, list[SourceFile]]
    ) -> Iterator[SourceFile]:
        """Yields the parts that the nearest stream's log, in their folder or above it, lacks."""
        levels = list({level for folder in by_folder for level in _partition_levels(folder)})
        with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
            logs = dict(zip(levels, pool.map(self._sink_log, levels), strict=True))
        by_stream: dict[str, list[SourceFile]] = defaultdict(list)
        for folder, parts in by_folder.items():
            streams_above = [
                level for level in _partition_levels(folder) if logs[level] is not None
            ]
            if streams_above:
                by_stream[streams_above[0]] += parts
        for stream, parts in by_stream.items():
            yield from self._not_logged(stream, logs[stream] or {}, parts)

    def _sink_log(self, folder: str) -> dict[int, SourceFile] | None:
        """Returns the files of a stream's log by batch, or None if no stream writes there."""
        files = list(self._files(f"{folder}/_spark_metadata"))
        if not (files or _is_local_folder(f"{folder}/_spark_metadata")):
            return None
        by_batch = {}
        for file in files:
            if match := _SINK_LOG.fullmatch(file.name):
                by_batch[int(match[1])] = file
        return by_batch

    def _not_logged(
        self, stream: str, logs: dict[int, SourceFile], parts: list[SourceFile]
    ) -> list[SourceFile]:
        """Returns the parts that no batch of the log names. Each batch is searched only once."""
        unseen = {part.name for part in parts}
        searched = min(self._last_searched.pop((stream, part.url), -1) for part in parts)
        for batch in sorted((batch for batch in logs if batch > searched), reverse=True):
            for lines in streams.whole_lines(self._blocks(logs[batch])):
                unseen.difference_update(unquote(name.decode()) for name in _PATH.findall(lines))
            if not unseen or logs[batch].name.endswith(".compact"):  # That has all earlier ones.
                break
        parts = [part for part in parts if part.name in unseen]
        self._last_searched |= {(stream, part.url): max(logs, default=-1) for part in parts}
        return parts

    def _files(self, folder: str) -> Iterator[SourceFile]:
        """Yields the files that are directly in the folder, or none if it cannot be listed."""
        if is_local(folder) and not _is_local_folder(folder):
            return
        try:
            yield from self._store.list(f"{folder}/", lambda url: url == folder)
        except NoSuchPath:
            return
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


def _partition_levels(folder: str) -> list[str]:
    """Returns the folder and those above it of which it may be a partition, the nearest first."""
    levels = [folder]
    while "=" in levels[-1].rpartition("/")[2]:
        levels.append(levels[-1].rpartition("/")[0])
    return levels


def _is_local_folder(url: str) -> bool:
    return is_local(url) and os.path.isdir(local_path(url))
