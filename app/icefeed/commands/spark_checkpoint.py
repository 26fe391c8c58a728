"""Reads, for `adopt`, which files a Spark file stream has committed, from its checkpoint.

`commits/N` says that micro-batch N was written. `offsets/N` gives each source's `logOffset` for
it, and `sources/I/K` the files that offset K added; `K.compact` also has all earlier ones.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from icefeed.config.schemes import cloud_of
from icefeed.errors import ConfigError, FileGone, IcefeedError
from icefeed.storage.files import SourceFile, canonical, is_local
from icefeed.storage.store import Store, Stores

_LOG_FILE = re.compile(r"(?P<log>commits|offsets|sources/\d+)/(?P<number>\d+)(\.compact)?")
_BLOCK_BYTES = 1024**2


@dataclass(frozen=True)
class Committed:
    """What the old job has loaded."""

    modified_micros: dict[str, int]
    """The time of each file as Spark saw it, by URL."""
    unfinished: int
    """How many more files Spark had begun on."""


def read_checkpoint(location: str, stores: Stores) -> Committed:
    """Returns the files that the checkpoint at this location shows as loaded."""
    if not (cloud_of(location) or is_local(location)):
        raise ConfigError(
            f"{location} is not on S3, GCS, Azure or a disk. Copy it to a folder first."
        )
    return SparkCheckpoint(location, stores(location)).committed()


class SparkCheckpoint:
    """The logs in the checkpoint folder of one Spark query."""

    def __init__(self, location: str, store: Store) -> None:
        self._root = canonical(location).rstrip("/")
        self._store = store
        self._logs: dict[str, dict[int, SourceFile]] = {}
        """The files of each log, such as `commits`, by their number."""
        self._names: list[str] = []

    def committed(self) -> Committed:
        self._list_logs()
        if not (commits := self._logs.get("commits")):
            raise self._not_a_checkpoint()
        begun = self._files_up_to(max(self._logs.get("offsets", commits)))
        done = self._files_up_to(max(commits))
        return Committed(done, len(begun.keys() - done.keys()))

    def _list_logs(self) -> None:
        for file in self._store.list(f"{self._root}/", lambda _folder: True):
            name = file.url.removeprefix(f"{self._root}/")
            self._names.append(name)
            if match := _LOG_FILE.fullmatch(name):
                self._logs.setdefault(match["log"], {})[int(match["number"])] = file

    def _files_up_to(self, batch: int) -> dict[str, int]:
        """Returns the time in microseconds of each file of this micro-batch or an earlier one."""
        _settings, *offsets = self._entries("offsets", batch)
        logs = {
            f"sources/{source}": offset["logOffset"]
            for source, offset in enumerate(offsets)
            if isinstance(offset, dict) and "logOffset" in offset
        }
        if not logs:
            raise IcefeedError(
                f"{self._root} is not the checkpoint of a Spark file stream, so it names no "
                "files. Use --before."
            )
        return {
            canonical(unquote(entry["path"])): entry["timestamp"] * 1000
            for log, last in logs.items()
            for entry in self._source_entries(log, last)
        }

    def _source_entries(self, log: str, last: int) -> Iterator[Any]:
        """Yields a source's entries up to offset `last`, starting at the latest compaction."""
        compacted = (n for n, f in self._logs.get(log, {}).items() if f.url.endswith(".compact"))
        first = max((number for number in compacted if number <= last), default=0)
        for number in range(first, last + 1):
            yield from self._entries(log, number)

    def _entries(self, log: str, number: int) -> list[Any]:
        """Parses one file of a log, which has a line for the version and then one for each entry.

        The entry of a source that has no offset yet is a dash, and becomes None.
        """
        name = f"{self._root}/{log}/{number}"
        if (file := self._logs.get(log, {}).get(number)) is None:
            raise IcefeedError(f"{name} is missing. Restore the checkpoint whole, or use --before.")
        try:
            with self._store.open(file) as stream:
                content = b"".join(iter(lambda: stream.read(_BLOCK_BYTES), b""))
            version, *lines = content.split(b"\n")
            if version.strip() != b"v1" or (log == "offsets" and not lines):
                raise ValueError("it is not in Spark's format v1")
            return [None if line == b"-" else json.loads(line) for line in lines if line]
        except FileGone as error:
            raise IcefeedError(f"{name} changed meanwhile. Stop the old job first.") from error
        except ValueError as error:
            raise IcefeedError(f"{name} cannot be read: {error}. Use --before.") from error

    def _not_a_checkpoint(self) -> IcefeedError:
        below = sorted({name.split("/commits/")[0] for name in self._names if "/commits/" in name})
        advice = (
            f"Name one of the folders in it: {', '.join(below)}." if below else "Check the path."
        )
        return IcefeedError(f"{self._root} holds no batch that Spark has committed. {advice}")
