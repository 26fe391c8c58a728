"""Finds the members of a zip or tar archive that hold something, and that no load reads."""

from collections.abc import Iterator

from icefeed.formats.archives import members as archives
from icefeed.formats.archives.rules import JUNK, why_passed_over
from icefeed.formats.bytes.compression import MOST_LAYERS, decompressed, detect_compression
from icefeed.formats.bytes.streams import Peeked, seekable
from icefeed.storage.store import Readable


def hidden_member(stream: Readable, exclude: tuple[str, ...], layers: int = 0) -> str | None:
    """Returns the name of the first one, if any. Of any other file it reads only the start."""
    source = Peeked(stream)
    kind = detect_compression(source.start)
    if kind is None or layers == MOST_LAYERS:
        return None
    if kind not in ("zip", "tar"):
        return hidden_member(decompressed(source, kind), exclude, layers + 1)
    for entry in _of_zip(source, layers) if kind == "zip" else archives.tar_entries(source):
        why = why_passed_over(entry, exclude)
        if why == JUNK or not entry.size:
            continue
        if why or entry.open is None:
            return entry.path
        if inner := hidden_member(entry.open(), exclude, layers + 1):
            return inner
    return None


def _of_zip(source: Peeked, layers: int) -> Iterator[archives.ArchiveEntry]:
    with seekable(source, layers == 0) as file:
        archive = archives.open_zip(file)
        if not archives.is_document(archive):
            yield from archives.zip_entries(archive)
