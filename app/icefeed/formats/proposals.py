"""Guesses the settings that `init` proposes for files without a config. A load never does."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeVar

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember, members
from icefeed.formats.bytes.encodings import OLD_OFFICE, detect_typed_format, is_text, utf_8_blocks
from icefeed.formats.plan import Findings, FormatOptions
from icefeed.formats.rows.sample import SAMPLED_FILES
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_T = TypeVar("_T")
_XML_START = re.compile(rb"<[?!]|<[\w:.-]+(\s[^>]*)?>\s*<|<[\w:.-]+\s[^>]*/>")
_MEDIA_START = re.compile(
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF|II\*\0|MM\0\*|ID3[\2-\4]|.{4}ftyp", re.DOTALL
)
_GAP = re.compile(" +")


def sniff_format(files: Sequence[SourceFile], stores: Stores) -> str:
    """Returns the format of the first file that has content, or "csv" if none has."""
    return _first_answer(_sniff_member, files, stores) or "csv"


def _sniff_member(member: FileMember) -> str | None:
    head = member.source.head
    if typed_format := detect_typed_format(head):
        return typed_format
    if _MEDIA_START.match(head):
        return "binary"
    if head.startswith((b"PK\3\4", OLD_OFFICE)):
        return "xlsx"
    blocks = utf_8_blocks(member.source, None, Findings())
    text = streams.with_head(blocks, 4096)[0].lstrip()
    if not text:
        return None
    is_array_of_objects = text.startswith(b"[") and text[1:].lstrip().startswith((b"{", b"]"))
    if text.startswith(b"{") or is_array_of_objects:
        return "json"
    return "xml" if _XML_START.match(text) else "csv"


def first_non_utf_8_lines(files: Sequence[SourceFile], stores: Stores) -> bytes:
    """Returns the start of the first text file that is not UTF-8 there, or nothing."""

    def lines_unless_utf_8(member: FileMember) -> bytes | None:
        lines = _leading_lines(member)
        return None if is_text(lines) else lines

    return _first_answer(lines_unless_utf_8, files, stores) or b""


def first_lines(files: Sequence[SourceFile], stores: Stores) -> bytes:
    """Returns the start of the first text file that has any, with all its control characters."""
    return _first_answer(partial(_leading_lines, has_raw_bytes=True), files, stores) or b""


def propose_row_tag(files: Sequence[SourceFile], stores: Stores) -> str | None:
    """Returns the element that seems to hold the rows, in the first XML file that shows one."""
    from icefeed.formats.xml import likely_row_tag

    return _first_answer(likely_row_tag, files, stores)


def propose_sheet(files: Sequence[SourceFile], stores: Stores) -> str | None:
    """Returns the name of the largest sheet of the first workbook that has several."""
    from icefeed.formats.workbooks.sheets import sheet_to_propose

    def largest(member: FileMember) -> str | None:
        with streams.seekable(member.source, member.is_whole_file) as file:
            return sheet_to_propose(file)

    return _first_answer(largest, files[:3], stores)


def propose_widths(files: Sequence[SourceFile], stores: Stores, encoding: str | None) -> list[int]:
    """Returns the widths of the fields, if the first file seems to have fixed ones.

    It seems so if all its first lines have spaces in the same places, and somewhere more than one.
    """
    text = (_first_answer(_leading_lines, files, stores) or b"").decode(
        encoding or "utf-8", "replace"
    )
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


def _leading_lines(member: FileMember, has_raw_bytes: bool = False) -> bytes:
    blocks = utf_8_blocks(member.source, None, Findings(), has_raw_bytes=has_raw_bytes)
    return next(streams.whole_lines(blocks), b"")


def _first_answer(
    answer: Callable[[FileMember], _T | None], files: Sequence[SourceFile], stores: Stores
) -> _T | None:
    """Asks `answer` of each member of the first files, until it gives something."""
    for file in files[:SAMPLED_FILES]:
        try:
            with stores(file.url).open(file) as stream:
                # The format xlsx only keeps a workbook from failing as an unexpected document.
                for member in members(stream, FormatOptions("xlsx")):
                    if result := answer(member):
                        return result
        except (BrokenFile, FileGone):
            continue  # Sampling says so.
    return None
