"""The values that `from: "$.head.day"` takes from outside a row.

They may follow the rows, as an invoice's total does, so the rows wait in a temporary file. Each
then gets the values appended to its text, so that a reject has them too.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape, quoteattr

from icefeed.formats.plan import Record
from icefeed.formats.xml.events import parsed
from icefeed.formats.xml.names import ElementNames, local_name
from icefeed.formats.xml.values import Values
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import folded

LARGEST_VALUE_BYTES = 1024**2
SEPARATOR = b"\n<!-- above the row -->\n"
"""No row's text has it, as comments are dropped."""
_IN_MEMORY_BYTES = 4 * 1024**2
_ESCAPES = {"\r": "&#13;"}


class Lead(NamedTuple):
    """How far an element is on the way of a `from`."""

    source: str
    rest: str
    """The folded steps that are left."""
    ranks: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    def after(self, tag: str, full_name: str, rank: int) -> "Lead | None":
        """Returns None if the next step is not this element or attribute."""
        for name in (folded(full_name), folded(local_name(tag))):
            if self.rest == name or self.rest.startswith(f"{name}."):
                rest = self.rest[len(name) + 1 :]
                return Lead(self.source, rest, (*self.ranks, rank), (*self.names, tag))
        return None


@dataclass
class Gathered:
    """What one `from` has found within an element."""

    values: list[tuple[Lead, bytes]] = field(default_factory=list)
    size: int = 0

    def add(self, lead: Lead, text: bytes) -> None:
        self.size += len(text)
        if self.size <= LARGEST_VALUE_BYTES:
            self.values.append((lead, text))

    def add_attribute(self, lead: Lead, value: str) -> None:
        self.add(lead, f"<attribute>{escape(value, _ESCAPES)}</attribute>".encode())

    def give_up(self) -> None:
        self.size += LARGEST_VALUE_BYTES + 1

    def take(self, other: "Gathered") -> None:
        self.size += other.size
        if self.size <= LARGEST_VALUE_BYTES:
            self.values += other.values

    def text(self, source: str) -> bytes:
        """Returns the value as XML. Of namesakes, it has those with the best right to the name."""
        best = min((lead.ranks for lead, _ in self.values), default=())
        chosen = [(lead, text) for lead, text in self.values if lead.ranks == best]
        start = f"<value from={quoteattr(source)}".encode()
        if self.size > LARGEST_VALUE_BYTES:
            return start + b' fault="too_large"/>'
        if len({tuple(map(folded, lead.names)) for lead, _ in chosen}) > 1:
            return start + b' fault="ambiguous"/>'
        return b"%s>%s</value>" % (start, b"".join(text for _, text in chosen))


class WaitingRows:
    """Keeps rows until the elements around them have ended."""

    def __init__(self, sources: Sequence[str], files: ExitStack) -> None:
        self._sources = sources
        self._files = files
        self._rows = self._new_file()
        self._ended: dict[int, IO[bytes]] = {}
        """By their depth, since elements of one depth end in the order of their rows."""

    def add_row(self, record: Record, anchors: Sequence[tuple[int, int] | None]) -> None:
        """`anchors` has for each source the depth and number of the element with its value."""
        pickle.dump((record.line, record.text, anchors), self._rows)

    def add_ended(self, depth: int, number: int, values: dict[str, bytes]) -> None:
        if depth not in self._ended:
            self._ended[depth] = self._new_file()
        pickle.dump((number, values), self._ended[depth])

    def records(self) -> Iterator[Record]:
        ended = {depth: _loaded(file) for depth, file in self._ended.items()}
        present: dict[int, Any] = dict.fromkeys(ended, (-1, {}))
        for line, text, anchors in _loaded(self._rows):
            parts = [text, SEPARATOR]
            for source, anchor in zip(self._sources, anchors, strict=True):
                if anchor is None:
                    parts.append(Gathered().text(source))
                    continue
                depth, number = anchor
                while present[depth][0] != number:
                    present[depth] = next(ended[depth])
                parts.append(present[depth][1][source])
            yield Record(line, b"".join(parts))

    def _new_file(self) -> IO[bytes]:
        return self._files.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES))


def values_above(
    text: bytes, sources: Sequence[str], names: ElementNames, values: Values
) -> dict[str, Any]:
    """Returns the values by their `from`. `text` is what follows the separator in a record."""
    stored = {one.get("from"): one for one in parsed(b"<values>%s</values>" % text)}
    paths = set(map(folded, sources))
    found = {}
    for source in sources:
        if (one := stored.get(source)) is None:
            reason = f"it was kept without {source}; use `icefeed reload`"
            raise BadRow(source, reason, Code.NO_ARRAY)
        if one.get("fault") == "too_large":
            reason = "it is over 1 MB, or holds rows; name a value inside it in `from`"
            raise BadRow(source, reason, Code.TOO_LARGE)
        if one.get("fault"):
            reason = "it is there in several namespaces; give `from` the prefix of one"
            raise BadRow(source, reason, Code.AMBIGUOUS)
        for each in one if names.wanted.child(source).is_text else ():
            for key in each.keys():  # noqa: SIM118
                if not paths.isdisjoint(folded(f"{source}.{mark}{key}") for mark in ("", "@")):
                    del each.attrib[key]  # It has a field of its own, so it is no unknown one.
        if some := [values.of(each, names.top(each.tag, source)) for each in one]:
            found[source] = some if len(some) > 1 else some[0]
    return found


def _loaded(file: IO[bytes]) -> Iterator[Any]:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)
