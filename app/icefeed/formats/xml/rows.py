"""Picks the rows out of an XML file's events, and keeps the parser's memory bounded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.plan import Findings, Record
from icefeed.formats.xml import events
from icefeed.formats.xml.names import (
    MOST_NAME_BYTES,
    MOST_NAMES,
    TOO_MANY_NAMES,
    local_name,
    namespace_of,
)
from icefeed.formats.xml.outside_values import WaitingRows
from icefeed.formats.xml.surroundings import Surroundings
from icefeed.schema.causes import quote_content
from icefeed.schema.types import fold_name

RowElement = tuple[Record, Any]
"""A row's record, and its parsed element."""

_MOST_NODES = 500_000
_LONGEST_NAMESPACE = 2048
_MOST_BATCH_BYTES = 4 * 1024**2
_SHORTEST_ATTRIBUTE = len(' a=""')


class _TagStep(NamedTuple):
    """A step of `xml.row_tag`: `item`, `media:item` or `:item`."""

    prefix: str
    colon: str
    name: str

    def matches(self, element: Any) -> bool:
        """Whether the element is this step. A prefix counts only where the file declares it."""
        if fold_name(local_name(element.tag)) != fold_name(self.name):
            return False
        if self.colon and not self.prefix:
            return element.prefix is None
        namespace = element.nsmap.get(self.prefix) if self.prefix else None
        return namespace in (None, namespace_of(element.tag))


class RowFinder:
    """Finds the elements of one file that `xml.row_tag` names."""

    def __init__(self, row_tag: str, sources: Sequence[str], waiting: WaitingRows | None) -> None:
        """`sources` are the `from` of the values outside the rows.

        If there are any, the rows go to `waiting` and are not yielded.
        """
        self.surroundings = Surroundings(sources, waiting)
        self._open = self.surroundings.open
        self._waiting = waiting
        self._row_tag = row_tag
        self._is_from_root = row_tag.startswith("/") and not row_tag.startswith("//")
        self._tag_steps = [
            _TagStep(*step.strip().rpartition(":")) for step in row_tag.strip("/").split("/")
        ]
        self._row_name = fold_name(self._tag_steps[-1].name)
        self._has_rows = False
        self._names: set[str] = set()
        self._checked_name_count = 0

    def rows(self, steps: Iterable[list[events.Event]]) -> Iterator[list[RowElement]]:
        """Yields batches of rows. Their elements are valid only until the next is asked for."""
        # This loop runs for every element of the file, so its state is in local variables.
        batch: list[RowElement] = []
        batch_bytes = 0
        row = None  # The row that is open, if any.
        row_line = 0
        last_element = None
        # These two measure the open row or, outside the rows, the text since the last tag.
        node_count = 0
        unfinished_bytes = 0
        namespace_bytes = 0  # Of the declarations on the start tag that comes next.
        defaults: events.Defaults = {}
        # A row within one step is small, and its names are counted when it is converted.
        is_small_row = False
        see_name = self._names.add
        for step in steps:
            for kind, subject, line in _drained(step):
                if kind == "start":
                    if is_small_row and row is not None:
                        continue
                    last_element = subject
                    see_name(subject.tag)
                    attribute_count = _count_attributes(subject)
                    if defaults:
                        added_bytes = events.apply_defaults(subject, defaults)
                        self.surroundings.bytes_read += added_bytes
                        batch_bytes += added_bytes
                        unfinished_bytes += added_bytes
                    if row is None:
                        if self._begins_row(subject):
                            row = subject
                            row_line = line
                            is_small_row = not (defaults or self._waiting)
                        else:
                            self._names.update(subject.keys())
                            self.surroundings.begin(subject, namespace_bytes, unfinished_bytes)
                        node_count = 0
                        unfinished_bytes = 0
                    node_count += 1 + attribute_count
                    namespace_bytes = 0
                elif kind == "end":
                    last_element = subject
                    if row is None:
                        self.surroundings.end(subject)
                        unfinished_bytes = 0
                    elif subject is row:
                        record = Record(row_line, _row_text(row))
                        if self._waiting:
                            self._waiting.add_row(record, self.surroundings.anchors())
                        else:
                            batch.append((record, row))
                        batch_bytes += len(record.text)
                        row = None
                        unfinished_bytes = 0
                        namespace_bytes = 0
                elif kind == "start-ns":
                    namespace_bytes += self._declare_namespace(*subject)
                    node_count += 1
                else:
                    defaults = subject
                if batch_bytes > _MOST_BATCH_BYTES:
                    yield batch
                    batch = []
                    batch_bytes = 0
                    self._check_limits(node_count, unfinished_bytes)
                    self._free_before(last_element if row is None else row)
            yield batch
            batch = []
            batch_bytes = 0
            is_small_row = False
            unfinished_bytes += events.STEP_BYTES
            self.surroundings.bytes_read += events.STEP_BYTES
            self._check_limits(node_count, unfinished_bytes)
            self._free_before(last_element if row is None else row)

    def report(self, findings: Findings) -> None:
        """Notes what was not loaded. Raises if the file has content, but no row."""
        names = self.surroundings.names_with_content
        if names and not self._has_rows:
            raise BrokenFile(
                f"it has no element {self._row_tag}, but "
                f"{quote_content(', '.join(names), 200)}; check source.file.xml.row_tag"
            )
        self.surroundings.note_not_loaded(findings)

    def _begins_row(self, element: Any) -> bool:
        """Returns whether an element outside any row is one, and tells the surroundings of it.

        They get the text before the element, and learn that they have rows.
        """
        parent = self._open[-1]
        previous = element.getprevious()
        if previous is not None:
            tail = previous.tail
            if tail and not tail.isspace():
                self.surroundings.see_text(parent, tail)
        tag = element.tag
        is_row = tag == parent.last_row_tag or (
            fold_name(local_name(tag)) == self._row_name
            and self._has_row_path(element)
            and self._has_row_namespace(element)
        )
        if is_row:
            parent.last_row_tag = tag
            if not parent.has_rows:
                self._has_rows = True
                for opened in self._open:
                    opened.has_rows = True
        return is_row

    def _has_row_path(self, element: Any) -> bool:
        """Whether an element with the rows' name matches all the steps of `xml.row_tag`."""
        steps = self._tag_steps
        if len(steps) == 1 and not (self._is_from_root or steps[0].colon):
            return True
        path = [*(opened.element for opened in self._open[1:]), element]
        if len(path) < len(steps) or (self._is_from_root and len(path) > len(steps)):
            return False
        return all(map(_TagStep.matches, reversed(steps), reversed(path)))

    def _has_row_namespace(self, element: Any) -> bool:
        """Whether an element has the namespace or the prefix of its document's first row.

        Raises if it has neither, and it is unclear which of the two is meant.
        """
        if len(self._open) == 1:  # It is a document by itself.
            return True
        document = self._open[1]
        namespace = namespace_of(element.tag)
        if document.first_row is None:
            document.first_row = (namespace, element.prefix)
        first_namespace, first_prefix = document.first_row
        if namespace == first_namespace or element.prefix == first_prefix:
            return True
        if first_prefix is None:  # After an `item`, a `media:item` is something else.
            return False
        name = local_name(element.tag)
        raise BrokenFile(
            f"it has {quote_content(f'{first_prefix}:{name}')} and "
            f"{quote_content((element.prefix or '') + ':' + name)}, in two namespaces; set "
            "source.file.xml.row_tag to one of them"
        )

    def _declare_namespace(self, prefix: str | None, namespace: str) -> int:
        """Checks a namespace's declaration and counts its names. Returns its length."""
        if len(namespace) > _LONGEST_NAMESPACE:
            raise BrokenFile("a namespace is longer than 2 KB; correct it")
        self._names.update((prefix or "", namespace))
        return len(prefix or "") + len(namespace) + len(' xmlns:=""')

    def _check_limits(self, node_count: int, unfinished_bytes: int) -> None:
        held_bytes = unfinished_bytes + self._open[-1].held_bytes
        if node_count > _MOST_NODES or held_bytes > streams.LONGEST_RECORD_BYTES:
            raise BrokenFile(
                f"a row has over {_MOST_NODES:,} elements and attributes, or 64 MB; set "
                "source.file.xml.row_tag to an element inside it"
            )
        if len(self._names) > self._checked_name_count:  # The parser never forgets a name.
            self._checked_name_count = len(self._names)
            if len(self._names) > MOST_NAMES or sum(map(len, self._names)) > MOST_NAME_BYTES:
                raise BrokenFile(TOO_MANY_NAMES)

    def _free_before(self, element: Any) -> None:
        """Deletes all that precedes an element from the tree, but no value that a source needs."""
        needed = self.surroundings.element_to_keep()
        if needed is not None:
            element = needed
        if element is None:
            return
        for kept in (element, *element.iterancestors()):
            while kept.getprevious() is not None:
                del kept.getparent()[0]


def _drained(step: list[events.Event]) -> Iterator[events.Event]:
    """Takes the events out of the list, which would otherwise keep all their elements alive."""
    step.reverse()
    return map(list.pop, repeat(step, len(step)))


def _row_text(row: Any) -> bytes:
    """Returns a row as XML. Raises if an element in it has too many attributes."""
    text: bytes = etree.tostring(row, encoding="utf-8", with_tail=False)
    if len(text) > _SHORTEST_ATTRIBUTE * events.MOST_ATTRIBUTES:
        for element in row.iter():
            _count_attributes(element)
    return text


def _count_attributes(element: Any) -> int:
    """Counts an element's attributes.

    Raises if they are too many, since lxml takes quadratic time to read their values.
    """
    count = len(element.attrib)
    if count > events.MOST_ATTRIBUTES:
        raise BrokenFile(events.TOO_MANY_ATTRIBUTES)
    return count
