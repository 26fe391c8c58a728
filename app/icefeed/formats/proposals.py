"""Guesses the settings that `init` proposes for files without a config. A load never does."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import TypeVar

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember, members
from icefeed.formats.bytes.encodings import OLD_OFFICE, detect_typed_format, is_text, utf_8_blocks
from icefeed.formats.pgp.decryption import NeedsKey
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


@dataclass(frozen=True)
class Files:
    """Some files, and what it takes to get at their members."""

    files: Sequence[SourceFile]
    stores: Stores
    options: FormatOptions
    """Only the settings for decrypting, and for choosing members, are used."""

    def answers(self, answer: Callable[[FileMember], _T | None]) -> Iterator[_T]:
        """Asks `answer` of each member of the first files, and yields whatever it gives."""
        for file in self.files[:SAMPLED_FILES]:
            try:
                yield from filter(None, map(answer, self._members(file)))
            except (BrokenFile, FileGone):
                continue  # Sampling says so.

    def first_answer(self, answer: Callable[[FileMember], _T | None]) -> _T | None:
        return next(self.answers(answer), None)

    def need_a_key(self) -> bool:
        """Whether any of the first files is a PGP message, or an archive that holds one."""
        every = replace(self, options=replace(self.options, members=("*",)))
        for file in self.files[:SAMPLED_FILES]:
            try:
                for _ in islice(every._members(file), 3):  # A README may come first.
                    pass
            except (BrokenFile, FileGone) as error:
                if isinstance(error, NeedsKey) or isinstance(error.__cause__, NeedsKey):
                    return True
        return False

    def _members(self, file: SourceFile) -> Iterator[FileMember]:
        # The format xlsx only keeps a workbook from failing as an unexpected document.
        options = replace(self.options, format="xlsx")
        with self.stores(file.url).open(file) as stream:
            yield from members(stream, options, Findings(file=file))


def sniff_format(files: Files) -> str:
    """Returns the format of the first file that has content, or "csv" if none has."""
    return files.first_answer(sniff_member) or "csv"


def sniff_member(member: FileMember) -> str | None:
    """Returns the format that a member's start shows, or None if it is blank."""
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


def first_non_utf_8_lines(files: Files) -> bytes:
    """Returns the start of the first text file that is not UTF-8 there, or nothing."""

    def lines_unless_utf_8(member: FileMember) -> bytes | None:
        lines = _leading_lines(member)
        return None if is_text(lines) else lines

    return files.first_answer(lines_unless_utf_8) or b""


def first_lines(files: Files) -> bytes:
    """Returns the start of the first text file that has any, with all its control characters."""
    return files.first_answer(partial(_leading_lines, has_raw_bytes=True)) or b""


def propose_row_tag(files: Files) -> str | None:
    """Returns the element that seems to hold the rows, in the first XML file that shows one."""
    from icefeed.formats.xml import likely_row_tag

    return files.first_answer(likely_row_tag)


def propose_sheet(files: Files) -> str | None:
    """Returns the name of the largest sheet of the first workbook that has several."""
    from icefeed.formats.workbooks.sheets import sheet_to_propose

    def largest(member: FileMember) -> str | None:
        with streams.seekable(member.source, member.is_whole_file) as file:
            return sheet_to_propose(file)

    return replace(files, files=files.files[:3]).first_answer(largest)


def propose_widths(files: Files, encoding: str | None) -> list[int]:
    """Returns the widths of the fields, if the first file seems to have fixed ones.

    It seems so if all its first lines have spaces in the same places, and somewhere more than one.
    """
    text = (files.first_answer(_leading_lines) or b"").decode(encoding or "utf-8", "replace")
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
