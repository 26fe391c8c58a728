"""Finds the members of a zip or tar archive that hold something, and that no load reads."""

from collections.abc import Iterator

from icefeed.formats.archives import members as archives
from icefeed.formats.archives.rules import JUNK, why_passed_over
from icefeed.formats.bytes.compression import MOST_LAYERS, PGP, decompressed, detect_compression
from icefeed.formats.bytes.streams import PeekedStream, seekable
from icefeed.storage.store import Readable


def first_unread_member(stream: Readable, exclude: tuple[str, ...], layers: int = 0) -> str | None:
    """Returns the name of the first member that holds something and is not read, if any.

    Of a file that is no archive, it reads only the start. It does not decrypt: every release that
    loads a PGP message also notes in the ledger which members it passes over.
    """
    source = PeekedStream(stream)
    kind = detect_compression(source.start)
    if kind is None or kind == PGP or layers == MOST_LAYERS:
        return None
    if kind not in ("zip", "tar"):
        return first_unread_member(decompressed(source, kind), exclude, layers + 1)
    entries = _zip_entries(source, layers) if kind == "zip" else archives.tar_entries(source)
    for entry in entries:
        note_kind = why_passed_over(entry, exclude)
        if note_kind == JUNK or not entry.size:
            continue
        if note_kind or entry.open is None:
            return entry.path
        if inner := first_unread_member(entry.open(), exclude, layers + 1):
            return inner
    return None


def _zip_entries(source: PeekedStream, layers: int) -> Iterator[archives.ArchiveEntry]:
    """Yields a zip's members, or none if it is an office document."""
    with seekable(source, is_whole_file=layers == 0) as file:
        archive = archives.open_zip(file)
        if not archives.is_document(archive):
            yield from archives.zip_entries(archive)
