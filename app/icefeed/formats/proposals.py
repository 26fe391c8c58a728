"""What `init` proposes for files that nothing describes yet. A load never guesses these."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember, members
from icefeed.formats.bytes.encodings import OLD_OFFICE, detect_typed_format, is_text, utf_8_blocks
from icefeed.formats.plan import Findings
from icefeed.formats.rows.sample import SAMPLED_FILES
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_T = TypeVar("_T")
_TAG = re.compile(rb"<[?!]|<[\w:.-]+(\s[^>]*)?>\s*<|<[\w:.-]+\s[^>]*/>")
_MEDIA = re.compile(
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF|II\*\0|MM\0\*|ID3[\2-\4]|.{4}ftyp", re.DOTALL
)
_GAP = re.compile(" +")


def sniff_format(files: Sequence[SourceFile], stores: Stores) -> str:
    """By the first file that has content."""

    def format_of(member: FileMember) -> str | None:
        if typed := detect_typed_format(head := member.source.head):
            return typed
        if head.startswith((b"PK\3\4", OLD_OFFICE)) or _MEDIA.match(head):
            return "binary" if _MEDIA.match(head) else "xlsx"
        blocks = utf_8_blocks(member.source, None, Findings())
        head = streams.with_head(blocks, 4096)[0].lstrip()
        is_json = head[:1] == b"{" or head[:1] + head[1:].lstrip()[:1] in (b"[{", b"[]")
        return ("json" if is_json else "xml" if _TAG.match(head) else "csv") if head else None

    return _first(format_of, files, stores) or "csv"


def not_utf_8(files: Sequence[SourceFile], stores: Stores) -> bytes:
    """The start of the first text file that is not UTF-8 there, if any."""
    return _first(lambda one: None if is_text(text := _lines(one)) else text, files, stores) or b""


def first_lines(files: Sequence[SourceFile], stores: Stores) -> bytes:
    """The start of the first text file that has any, with all its control characters."""
    return _first(partial(_lines, has_raw_bytes=True), files, stores) or b""


def row_tag(files: Sequence[SourceFile], stores: Stores) -> str | None:
    from icefeed.formats.xml import likely_row_tag

    return _first(likely_row_tag, files, stores)


def largest_sheet(files: Sequence[SourceFile], stores: Stores) -> str | None:
    """Of the first workbook that has several."""
    from icefeed.formats.workbooks.sheets import largest_of_several

    def largest(member: FileMember) -> str | None:
        with streams.seekable(member.source, member.is_whole_file) as file:
            return largest_of_several(file)

    return _first(largest, files[:3], stores)


def widths(files: Sequence[SourceFile], stores: Stores, encoding: str | None) -> list[int]:
    """Where all the first lines have spaces in the same places, and somewhere more than one."""
    text = (_first(_lines, files, stores) or b"").decode(encoding or "utf-8", "replace")
    lines = [line for line in text.splitlines()[:1000] if line.strip(" -=")]
    longest = max(map(len, lines), default=0)
    if len(lines) < 3 or not any("  " in line.strip() for line in lines):
        return []
    columns = list(zip(*(line.ljust(longest) for line in lines), strict=True))
    shape = "".join(" " if set(column) == {" "} else "x" for column in columns)
    # A gap belongs to the field before it, unless the next one is aligned to the right.
    gaps = [gap for gap in _GAP.finditer(shape) if gap.start() and gap.end() < longest]
    cuts = [gap.start() + 1 if " " in columns[gap.end()] else gap.end() for gap in gaps]
    return [end - start for start, end in pairwise([0, *cuts, longest])] if cuts else []


def _lines(member: FileMember, has_raw_bytes: bool = False) -> bytes:
    blocks = utf_8_blocks(member.source, None, Findings(), has_raw_bytes)
    return next(streams.whole_lines(blocks), b"")


def _first(
    answer: Callable[[FileMember], _T | None], files: Sequence[SourceFile], stores: Stores
) -> _T | None:
    for file in files[:SAMPLED_FILES]:
        try:
            with stores(file.url).open(file) as stream:
                if found := next(filter(None, map(answer, members(stream, "xlsx"))), None):
                    return found
        except (BrokenFile, FileGone):
            continue  # Sampling says so.
    return None
