"""The values that a field takes from outside the rows, with a `from` such as `$.head.day`.

Such a `from` is called a source here. Its value may follow the rows, as an invoice's total does, so
the rows wait in a temporary file. Each then gets the values appended to its text, so that a reject
has them too.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape, quoteattr

from icefeed.formats.plan import Record
from icefeed.formats.xml.events import parse_element
from icefeed.formats.xml.names import ElementNames, local_name
from icefeed.formats.xml.values import ElementConverter
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.types import fold_name

LARGEST_VALUE_BYTES = 1024**2
SEPARATOR = b"\n<!-- above the row -->\n"
"""Stands between a row's text and its outside values. No row has it, as comments are dropped."""
_IN_MEMORY_BYTES = 4 * 1024**2
_ESCAPES = {"\r": "&#13;"}

Anchor = tuple[int, int]
"""The depth and the number of the element around a row that holds a source's value for it."""


class PathMatch(NamedTuple):
    """How far the path from the root to an element matches a source."""

    source: str
    rest: str
    """The folded steps of the source that are left. Empty once the value is reached."""
    ranks: tuple[int, ...] = ()
    """The `Rank` of each matched element or attribute."""
    tags: tuple[str, ...] = ()

    def advanced(self, tag: str, full_name: str, rank: int) -> "PathMatch | None":
        """Returns the match one step further, or None if this element or attribute is not next."""
        for name in (fold_name(full_name), fold_name(local_name(tag))):
            if self.rest == name or self.rest.startswith(f"{name}."):
                rest = self.rest[len(name) + 1 :]
                return PathMatch(self.source, rest, (*self.ranks, rank), (*self.tags, tag))
        return None


@dataclass
class GatheredValues:
    """The values, as XML text, that one source has reached within an element."""

    values: list[tuple[PathMatch, bytes]] = field(default_factory=list)
    size: int = 0
    """Their bytes. Beyond LARGEST_VALUE_BYTES they are only counted, and no longer kept."""

    def add(self, match: PathMatch, text: bytes) -> None:
        self.size += len(text)
        if self.size <= LARGEST_VALUE_BYTES:
            self.values.append((match, text))

    def add_attribute(self, match: PathMatch, value: str) -> None:
        self.add(match, f"<attribute>{escape(value, _ESCAPES)}</attribute>".encode())

    def add_all(self, other: "GatheredValues") -> None:
        self.size += other.size
        if self.size <= LARGEST_VALUE_BYTES:
            self.values += other.values

    def mark_too_large(self) -> None:
        self.size += LARGEST_VALUE_BYTES + 1

    def to_xml(self, source: str) -> bytes:
        """Returns the `<value>` element that is appended to a row's text.

        Where several things have the source's name, it holds those with the best right to that.
        """
        start = f"<value from={quoteattr(source)}".encode()
        if self.size > LARGEST_VALUE_BYTES:
            return start + b' fault="too_large"/>'
        best_ranks = min((match.ranks for match, _ in self.values), default=())
        chosen = [(match, text) for match, text in self.values if match.ranks == best_ranks]
        if len({tuple(map(fold_name, match.tags)) for match, _ in chosen}) > 1:
            return start + b' fault="ambiguous"/>'
        return b"%s>%s</value>" % (start, b"".join(text for _, text in chosen))


class WaitingRows:
    """Keeps rows in temporary files until the elements around them have ended."""

    def __init__(self, sources: Sequence[str], files: ExitStack) -> None:
        """`files` will close the temporary files."""
        self._sources = sources
        self._files = files
        self._rows = self._new_file()
        # A file for each depth, since the elements of one depth end in the order of their rows.
        self._ended_by_depth: dict[int, IO[bytes]] = {}

    def add_row(self, record: Record, anchors: Sequence[Anchor | None]) -> None:
        """Stores a row, with an anchor for each source whose path leads past it."""
        pickle.dump((record.line, record.text, anchors), self._rows)

    def add_ended(self, depth: int, number: int, values: dict[str, bytes]) -> None:
        """Stores the values, by source, that an element has for the rows inside it."""
        if depth not in self._ended_by_depth:
            self._ended_by_depth[depth] = self._new_file()
        pickle.dump((number, values), self._ended_by_depth[depth])

    def records(self) -> Iterator[Record]:
        """Yields the rows in order, each with its outside values appended."""
        ended = {depth: _unpickled(file) for depth, file in self._ended_by_depth.items()}
        current_number = dict.fromkeys(ended, -1)
        current_values: dict[int, dict[str, bytes]] = {}
        for line, text, anchors in _unpickled(self._rows):
            parts = [text, SEPARATOR]
            for source, anchor in zip(self._sources, anchors, strict=True):
                if anchor is None:
                    parts.append(GatheredValues().to_xml(source))
                    continue
                depth, number = anchor
                while current_number[depth] != number:
                    current_number[depth], current_values[depth] = next(ended[depth])
                parts.append(current_values[depth][source])
            yield Record(line, b"".join(parts))

    def _new_file(self) -> IO[bytes]:
        return self._files.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES))


def read_outside_values(
    text: bytes, sources: Sequence[str], names: ElementNames, converter: ElementConverter
) -> dict[str, Any]:
    """Converts the text after a record's SEPARATOR to values, by source. Raises BadRow."""
    holders = {
        holder.get("from"): holder for holder in parse_element(b"<values>%s</values>" % text)
    }
    folded_sources = set(map(fold_name, sources))
    values_by_source = {}
    for source in sources:
        holder: Any = holders.get(source)
        _check_holder(holder, source)
        if names.schema.child(source).is_text:
            for element in holder:
                _drop_attributes_with_fields(element, source, folded_sources)
        values = [converter.value(element, names.top(element.tag, source)) for element in holder]
        if values:
            values_by_source[source] = values if len(values) > 1 else values[0]
    return values_by_source


def _check_holder(holder: Any, source: str) -> None:
    """Raises if a record lacks a source's `<value>` element, or that has a fault."""
    if holder is None:
        reason = f"it was kept without {source}; use `icefeed reload`"
        raise BadRow(source, reason, RejectCode.NO_ARRAY)
    if holder.get("fault") == "too_large":
        reason = "it is over 1 MB, or holds rows; name a value inside it in `from`"
        raise BadRow(source, reason, RejectCode.TOO_LARGE)
    if holder.get("fault"):
        reason = "it is there in several namespaces; give `from` the prefix of one"
        raise BadRow(source, reason, RejectCode.AMBIGUOUS)


def _drop_attributes_with_fields(element: Any, source: str, folded_sources: set[str]) -> None:
    """Removes the attributes that other sources take, so that they are no unknown fields."""
    for key in list(element.attrib):
        spellings = (fold_name(f"{source}.{key}"), fold_name(f"{source}.@{key}"))
        if not folded_sources.isdisjoint(spellings):
            del element.attrib[key]


def _unpickled(file: IO[bytes]) -> Iterator[Any]:
    """Yields all that was pickled to a file, from its start."""
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)
