"""Proposes `source.file.members` for archives that hold more than the rows of one table."""

import io
import re
from dataclasses import dataclass, replace
from itertools import islice

from icefeed.config.folders import escape_glob
from icefeed.errors import BrokenFile
from icefeed.formats import proposals
from icefeed.formats.archives.rules import README, is_matched
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.streams import PeekedStream, read_fully
from icefeed.logs import log
from icefeed.schema.causes import quote_content

_SAMPLED_ARCHIVES = 5
_SAMPLED_MEMBERS = 1000
_SAMPLED_BYTES = 256 * 1024
_MOST_NAMED = 5
_DOCUMENT = re.compile(
    r"(?:\.(?:md|rtf|html?|pdf|docx?|pptx?|png|jpe?g|xsd|sig|md5|sha\d+(?:sum)?)"
    r"|^(?:licen[cs]e|notice|manifest|checksums?|(?:md5|sha\d+)sums)(?:\.\w+)?)$",
    re.IGNORECASE,
)
_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz)(?:\.\w+)*$", re.IGNORECASE)
_CELL_END = re.compile(rb'[,;|\t"\r]+')
_JSON_KEY = re.compile(rb'"([^"]+)"\s*:')


@dataclass(frozen=True)
class MemberChoice:
    """Globs for `source.file.members`, and the sampled members that they leave out."""

    globs: list[str]
    left_out: list[str]

    def warn(self) -> None:
        log.warning(
            "The archives also hold %s, which `members` leaves out. To load another table, give "
            "it a feed with its own `members`.",
            ", ".join(map(quote_content, self.left_out[:_MOST_NAMED])),
        )


@dataclass(frozen=True)
class _Member:
    """What the name and the start of a member show."""

    path: str
    format: str | None
    columns: frozenset[bytes]
    """The names in its header or first record. It is empty if they cannot be told."""
    size: int
    """Its size, as far as it was sampled."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_document(self) -> bool:
        return bool(README.search(self.name) or _DOCUMENT.search(self.name))

    @property
    def may_be_a_note(self) -> bool:
        return (
            self.format == "csv"
            and _ending(self.name).lower() in ("", ".txt")
            and len(self.columns) < 3
        )

    def is_like(self, other: "_Member") -> bool:
        """Whether the two seem to hold rows of one table."""
        if _glob(self.path) == _glob(other.path):
            return True
        if (self.format, _ending(self.name)) != (other.format, _ending(other.name)):
            return False
        shared = len(self.columns & other.columns)
        return 2 * shared > len(self.columns | other.columns) or self.columns == other.columns


def propose_members(files: proposals.Files) -> MemberChoice | None:
    """Returns globs for the members of the largest table, or None if all members belong to it."""
    every = replace(files.options, members=("*",))
    first = replace(files, files=files.files[:_SAMPLED_ARCHIVES], options=every)
    members = list(islice(first.answers(_describe), _SAMPLED_MEMBERS))
    data = [member for member in members if member.format and not member.is_document]
    if not data:
        return None
    # A note for people may well be longer than a day's rows.
    largest = max(data, key=lambda member: (not member.may_be_a_note, member.size))
    chosen = [member for member in data if member.is_like(largest)]
    others = [member for member in members if member not in chosen]
    if not others:
        return None
    folders = {folder for member in chosen for folder in member.path.split("/")[:-1]}
    inner_archives = sorted({_glob(folder) for folder in folders if _ARCHIVE.search(folder)})
    left_out = list(dict.fromkeys(member.path for member in others))
    return MemberChoice(inner_archives + _globs(chosen, others), left_out)


def _globs(chosen: list[_Member], others: list[_Member]) -> list[str]:
    """Returns the widest globs that tell the two apart: by their endings, names or paths."""
    endings = {_ending(member.name) for member in chosen}
    if "" not in endings and endings.isdisjoint(_ending(member.name) for member in others):
        return sorted(f"*{escape_glob(ending)}" for ending in endings)
    by_name = tuple(sorted({_glob(member.name) for member in chosen}))
    if not any(is_matched(member.path, by_name) for member in others):
        return list(by_name)
    return sorted({f"/{_glob(member.path.removeprefix('./'))}" for member in chosen})


def _describe(member: FileMember) -> _Member | None:
    """Samples a member. Returns None if it is empty, or a file that is no archive."""
    if not (member.name and member.source.start):
        return None
    start = read_fully(member.source, _SAMPLED_BYTES)
    try:
        format_ = proposals.sniff_member(replace(member, source=PeekedStream(io.BytesIO(start))))
    except BrokenFile:
        format_ = None
    line = start.lstrip().partition(b"\n")[0]
    columns: list[bytes] = []
    if format_ == "json":
        columns = _JSON_KEY.findall(line)
    elif format_ == "csv":
        columns = [cell.strip().lower() for cell in _CELL_END.split(line) if cell.strip()]
        if any(cell[:1].isdigit() for cell in columns):  # It is a row, so only its width tells.
            columns = [b"%d" % position for position in range(len(columns))]
    return _Member(member.name, format_, frozenset(columns), len(start))


def _glob(name: str) -> str:
    """Returns a glob for the name, and for those that differ from it only in a date or number."""
    return re.sub(r"\d(?:[\d_.:T-]*\d)?", "*", escape_glob(name))


def _ending(name: str) -> str:
    """Returns the name's last extensions that have no digits, such as `.csv.gz`."""
    match = re.search(r"(?:\.(?:[A-Za-z]+|bz2|lz4))+$", name)
    return match[0] if match else ""
