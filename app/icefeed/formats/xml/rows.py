"""Finds the rows of a file, and looks at all that lies outside them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings, Record
from icefeed.formats.xml import events
from icefeed.formats.xml.above import LARGEST_VALUE_BYTES, Gathered, Lead, WaitingRows
from icefeed.formats.xml.names import (
    ABOVE,
    MOST_NAME_BYTES,
    MOST_NAMES,
    TOO_MANY_NAMES,
    attribute_name,
    element_name,
    local_name,
    namespace_of,
    rank_of,
)
from icefeed.schema.text import shown
from icefeed.schema.types import folded

Row = tuple[Record, Any]
"""With its element."""

_MOST_ELEMENTS = 500_000
_MOST_DEPTH = 250
_MOST_NAMESPACE_BYTES = 64 * 1024
_LONGEST_NAMESPACE = 2048
_MOST_PATHS = 200
_MOST_NAMED = 10
_HELD_BYTES = 4 * 1024**2
_SCHEMA_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"


@dataclass(eq=False)
class _Open:
    """An element outside the rows that has begun."""

    element: Any
    tag: str
    path: str
    """As `from` would spell it."""
    number: int = 0
    namespace_bytes: int = 0
    held_bytes: int = 0
    """Both count the elements around it too."""
    leads: list[Lead] = field(default_factory=list)
    arrived: list[Lead] = field(default_factory=list)
    """Those that end at this element."""
    began_at: int = 0
    is_taken: bool = False
    """Whether a `from` takes it, or an element around it."""
    has_rows: bool = False
    row_tag: str | None = None
    """That of its last child that was a row."""
    gathered: dict[str, Gathered] = field(default_factory=lambda: defaultdict(Gathered))
    anchors: list[tuple[int, int] | None] | None = None
    first_row: tuple[str, str | None] | None = None
    """The namespace and prefix of a document's first row."""


class RowFinder:
    """Reads one file."""

    def __init__(self, row_tag: str, sources: Sequence[str], waiting: WaitingRows | None) -> None:
        """`sources` are the `from` of the values above the rows. With any, rows go to `waiting`."""
        self.not_loaded: dict[str, None] = {}
        """The paths of the values outside the rows that no `from` takes."""
        self._row_tag = row_tag
        self._is_from_root = row_tag.startswith("/") and not row_tag.startswith("//")
        self._steps = [step.strip().rpartition(":") for step in row_tag.strip("/").split("/")]
        self._row_name = folded(self._steps[-1][2])
        self._sources = sources
        self._waiting = waiting
        self._open = [_Open(None, "", "")]
        self._number = 0
        self._weight = 0
        """Grows by what is read, and by what a DTD adds."""
        self._names: set[str] = set()
        self._counted_names = 0
        self._has_rows = False
        self._with_content: dict[str, None] = {}
        self._paths_with_rows: set[str] = set()
        self._paths_without_rows: set[str] = set()

    def rows(self, steps: Iterable[list[events.Event]]) -> Iterator[list[Row]]:
        """Yields some rows at a time. Their elements last until more are asked for."""
        row = element = None
        rows: list[Row] = []
        defaults: events.Defaults = {}
        first_line = nodes = size = held = declared = 0
        is_small = False
        see_name = self._names.add
        for step in steps:
            for kind, one, line in _drained(step):
                if kind == "start":
                    # A row within one step is small, and its names are counted with its values.
                    if is_small and row is not None:
                        continue
                    element = one
                    see_name(one.tag)
                    attributes = _count_attributes(one)
                    if defaults:
                        added = events.apply_defaults(one, defaults)
                        self._weight += added
                        held += added
                        size += added
                    if row is None:
                        if self._begin(one, declared, size):
                            row = one
                            first_line = line
                            is_small = not (defaults or self._waiting)
                        nodes = size = 0
                    nodes += 1 + attributes
                    declared = 0
                elif kind == "end":
                    element = one
                    if row is None:
                        self._end(one)
                        size = 0
                    elif one is row:
                        text = etree.tostring(row, encoding="utf-8", with_tail=False)
                        if len(text) > 5 * events.MOST_ATTRIBUTES:
                            for inner in row.iter():
                                _count_attributes(inner)
                        rows.append((Record(first_line, text), row))
                        held += len(text)
                        row = None
                        size = declared = 0
                        if self._waiting:
                            self._waiting.add_row(rows.pop()[0], self._anchors())
                elif kind == "start-ns":
                    declared += self._declare(*one)
                    nodes += 1
                else:
                    defaults = one
                if held > _HELD_BYTES:
                    yield rows
                    rows = []
                    held = 0
                    self._let_go(element if row is None else row, nodes, size)
            yield rows
            rows = []
            held = 0
            is_small = False
            size += events.STEP_BYTES
            self._weight += events.STEP_BYTES
            self._let_go(element if row is None else row, nodes, size)

    def stop(self) -> None:
        """Ends the elements that are still open, in a file that is read only in part."""
        while len(self._open) > 1:
            self._end(self._open[-1].element)

    def report(self, found: Findings) -> None:
        """Notes what was not loaded. Raises if the file has content, but no row."""
        if self._with_content and not self._has_rows:
            raise BrokenFile(
                f"it has no element {self._row_tag}, but "
                f"{shown(', '.join(self._with_content), 200)}; check source.file.xml.row_tag"
            )
        paths = list(self.not_loaded)
        # An invoice without lines gives no row that could hold its number.
        barren = self._paths_without_rows & (self._paths_with_rows or {"$"})
        paths += [f"{path} where it has no row" for path in sorted(barren)]
        if paths:
            listed = ", ".join(shown(path, 100) for path in paths[:_MOST_NAMED])
            more = ", …" if len(paths) > _MOST_NAMED else ""
            found.note(
                NoteKind.OUTSIDE_THE_ROWS, f"{listed}{more}; a field's `from` may name such a path"
            )

    def _begin(self, element: Any, declared: int, size: int) -> bool:
        """Returns whether the element is a row."""
        parent = self._open[-1]
        tag = element.tag
        if (
            (before := element.getprevious()) is not None
            and (tail := before.tail)
            and not tail.isspace()
        ):
            self._see_text(parent, tail)
        if tag == parent.row_tag or (
            folded(local_name(tag)) == self._row_name and self._is_row(element)
        ):
            parent.row_tag = tag
            if not parent.has_rows:
                self._has_rows = True
                for one in self._open:
                    one.has_rows = True
            return True
        self._number += 1
        path = f"{parent.path}.{_step(element, parent.tag)}"[:1000] if parent.path else "$"
        own = _Open(element, tag, path, self._number, began_at=self._weight)
        own.namespace_bytes = parent.namespace_bytes + declared
        own.held_bytes = parent.held_bytes + size
        # Each row's text repeats the namespaces around it.
        if len(self._open) > _MOST_DEPTH or own.namespace_bytes > _MOST_NAMESPACE_BYTES:
            raise BrokenFile(
                f"outside its rows it has over {_MOST_DEPTH} levels, or 64 KB of namespaces; "
                "check source.file.xml.row_tag"
            )
        if not parent.path:
            own.leads = [Lead(one, folded(one.removeprefix(ABOVE))) for one in self._sources]
        for lead in parent.leads:
            full_name = element_name(element, parent.tag)
            if further := lead.after(tag, full_name, rank_of(tag, full_name, parent.tag)):
                (own.leads if further.rest else own.arrived).append(further)
        own.is_taken = parent.is_taken or bool(own.arrived)
        self._open.append(own)
        for key, value in element.items():
            self._see_attribute(own, key, value)
        return False

    def _is_row(self, element: Any) -> bool:
        if len(self._steps) > 1 or self._is_from_root or self._steps[0][1]:
            path = [*(one.element for one in self._open[1:]), element]
            if len(path) < len(self._steps) or (
                self._is_from_root and len(path) > len(self._steps)
            ):
                return False
            if not all(map(_is_step, reversed(path), reversed(self._steps))):
                return False
        if len(self._open) == 1:
            return True
        document = self._open[1]
        namespace = namespace_of(element.tag)
        document.first_row = document.first_row or (namespace, element.prefix)
        first_namespace, first_prefix = document.first_row
        if namespace == first_namespace or element.prefix == first_prefix:
            return True
        if first_prefix is None:  # Beside `item`, a `media:item` is something else.
            return False
        name = local_name(element.tag)
        raise BrokenFile(
            f"it has {shown(f'{first_prefix}:{name}')} and "
            f"{shown((element.prefix or '') + ':' + name)}, in two namespaces; set "
            "source.file.xml.row_tag to one of them"
        )

    def _see_attribute(self, own: _Open, key: str, value: str) -> None:
        self._names.add(key)
        tag = f"@{key}"
        full_name = attribute_name(own.element, key)
        is_taken = own.is_taken
        for lead in own.leads:
            further = lead.after(tag, full_name, rank_of(tag, full_name, own.tag))
            if further and not further.rest:
                own.gathered[lead.source].add_attribute(further, value)
                is_taken = True
        if is_taken:
            return
        if len(self._open) > 2:
            self._see_content(own)
        if value and not key.startswith(_SCHEMA_INSTANCE):
            self._leave(f"{own.path}.{full_name.removeprefix('@')}")

    def _see_text(self, own: _Open, text: str | None) -> None:
        if text and not own.is_taken and text.replace("\ufeff", "").strip():
            self._see_content(own)
            self._leave(own.path or "text outside the documents")

    def _see_content(self, own: _Open) -> None:
        if len(self._with_content) < _MOST_NAMED:
            self._with_content[local_name(own.tag) or "text"] = None

    def _leave(self, path: str) -> None:
        if len(self.not_loaded) < _MOST_PATHS:
            self.not_loaded[path] = None

    def _end(self, element: Any) -> None:
        own = self._open[-1]
        self._see_text(own, element.text)
        self._see_text(own, element[-1].tail if len(element) else None)
        if not own.path:  # It is the file.
            return
        self._open.pop()
        parent = self._open[-1]
        for lead in own.arrived:
            if own.has_rows or self._is_too_large(own):
                parent.gathered[lead.source].give_up()
            else:
                text = etree.tostring(element, encoding="utf-8", with_tail=False)
                parent.gathered[lead.source].add(lead, text)
        if not own.leads:
            return
        if own.has_rows:  # Its values belong to its own rows, and to no others.
            assert self._waiting
            values = {
                lead.source: own.gathered[lead.source].text(lead.source) for lead in own.leads
            }
            self._waiting.add_ended(len(self._open), own.number, values)
            self._paths_with_rows.add(own.path)
        elif own.gathered:
            self._paths_without_rows.add(own.path)
            for source, gathered in own.gathered.items() if parent.path else ():
                parent.gathered[source].take(gathered)

    def _anchors(self) -> list[tuple[int, int] | None]:
        """Returns for each source the innermost element around the row that is on its way."""
        parent = self._open[-1]
        if parent.anchors is None:
            innermost = {
                lead.source: (depth, one.number)
                for depth, one in enumerate(self._open)
                for lead in one.leads
            }
            parent.anchors = [innermost.get(source) for source in self._sources]
        return parent.anchors

    def _declare(self, prefix: str | None, namespace: str) -> int:
        """Returns the length of a namespace's declaration."""
        if len(namespace) > _LONGEST_NAMESPACE:
            raise BrokenFile("a namespace is longer than 2 KB; correct it")
        self._names.update((prefix or "", namespace))
        return len(prefix or "") + len(namespace) + len(' xmlns:=""')

    def _is_too_large(self, own: _Open) -> bool:
        return self._weight - own.began_at > 2 * LARGEST_VALUE_BYTES

    def _let_go(self, element: Any, nodes: int, size: int) -> None:
        """Checks the limits, and frees all that stands before the element."""
        if (
            nodes > _MOST_ELEMENTS
            or size + self._open[-1].held_bytes > streams.LONGEST_RECORD_BYTES
        ):
            raise BrokenFile(
                f"a row has over {_MOST_ELEMENTS:,} elements and attributes, or 64 MB; set "
                "source.file.xml.row_tag to an element inside it"
            )
        if len(self._names) > self._counted_names:  # The parser never forgets a name.
            self._counted_names = len(self._names)
            if len(self._names) > MOST_NAMES or sum(map(len, self._names)) > MOST_NAME_BYTES:
                raise BrokenFile(TOO_MANY_NAMES)
        needed = (one.element for one in self._open if one.arrived and not self._is_too_large(one))
        if (element := next(needed, element)) is not None:
            for one in (element, *element.iterancestors()):
                while one.getprevious() is not None:
                    del one.getparent()[0]


def _drained(step: list[events.Event]) -> Iterator[events.Event]:
    """Takes the events out of the list, which would otherwise keep all their elements alive."""
    step.reverse()
    return map(list.pop, repeat(step, len(step)))


def _count_attributes(element: Any) -> int:
    """Raises if they are too many, since lxml takes quadratic time to read their values."""
    if (count := len(element.attrib)) > events.MOST_ATTRIBUTES:
        raise BrokenFile(events.TOO_MANY_ATTRIBUTES)
    return count


def _is_step(element: Any, step: tuple[str, str, str]) -> bool:
    """A prefix counts only where the file declares it."""
    prefix, colon, name = step
    if folded(local_name(element.tag)) != folded(name):
        return False
    if colon and not prefix:
        return element.prefix is None
    namespace = element.nsmap.get(prefix) if prefix else None
    return namespace in (None, namespace_of(element.tag))


def _step(element: Any, parents_tag: str) -> str:
    """Returns the element's name in a path, with a prefix only if its parent has another."""
    if element.prefix and namespace_of(element.tag) != namespace_of(parents_tag):
        return f"{element.prefix}:{local_name(element.tag)}"
    return local_name(element.tag)
