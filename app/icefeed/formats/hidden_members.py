"""Finds the members of a zip or tar archive that hold something, and that no load reads."""

import tarfile
import zipfile
from collections.abc import Iterator
from typing import Any

from icefeed.formats.compression import (
    DOCUMENT_PARTS,
    MOST_LAYERS,
    READERS,
    Checked,
    compression_of,
    is_hidden_member,
    translated,
)
from icefeed.formats.streams import Peeked, seekable
from icefeed.storage.store import Readable

_LITTER = (".DS_Store", "Thumbs.db", "_SUCCESS")


def hidden_member(stream: Readable, layers: int = 0) -> str | None:
    """Returns the name of the first one, if any. Of any other file it reads only the start."""
    source = Peeked(stream)
    kind = compression_of(source.start)
    if kind is None or layers == MOST_LAYERS:
        return None
    if kind not in ("zip", "tar"):
        return hidden_member(Checked(READERS[kind](source), kind), layers + 1)
    with translated(kind):
        for name, opened in _of_zip(source, layers) if kind == "zip" else _of_tar(source):
            if opened is None:
                return name
            if inner := hidden_member(opened, layers + 1):
                return inner
    return None


def _of_zip(source: Peeked, layers: int) -> Iterator[tuple[str, Any]]:
    """Yields each member that may hold data, and opens those that a load reads."""
    with seekable(source, layers == 0) as file, zipfile.ZipFile(file) as archive:
        if DOCUMENT_PARTS & set(archive.namelist()):
            return
        for entry in archive.infolist():
            if entry.file_size and not _is_litter(entry.filename):
                yield (
                    entry.filename,
                    None if is_hidden_member(entry.filename) else archive.open(entry),
                )


def _of_tar(source: Any) -> Iterator[tuple[str, Any]]:
    with tarfile.open(fileobj=source, mode="r|") as archive:
        for entry in archive:
            if entry.size and not _is_litter(entry.name):
                yield (
                    entry.name,
                    None if is_hidden_member(entry.name) else archive.extractfile(entry),
                )


def _is_litter(path: str) -> bool:
    """Whether it is one of the files that macOS, Windows and Hadoop leave beside data."""
    name = path.rpartition("/")[2]
    is_checksum = name.startswith(".") and name.endswith(".crc")
    return name in _LITTER or name.startswith("._") or is_checksum
