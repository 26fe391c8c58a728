"""Looks at the parts of an XML file that lie outside its rows.

It gathers the values that fields take from there (see `outside_values`), and lists those that no
field takes, so that they are not lost in silence.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings
from icefeed.formats.xml.events import XSI
from icefeed.formats.xml.names import (
    FROM_ROOT,
    full_attribute_name,
    full_element_name,
    local_name,
    namespace_of,
    rank_of,
)
from icefeed.formats.xml.outside_values import (
    LARGEST_VALUE_BYTES,
    Anchor,
    GatheredValues,
    PathMatch,
    WaitingRows,
)
from icefeed.schema.causes import quote_content
from icefeed.schema.types import fold_name

_MOST_DEPTH = 250
_MOST_NAMESPACE_BYTES = 64 * 1024
_LONGEST_PATH = 1000
_MOST_PATHS = 200
_MOST_NAMED = 10


@dataclass(eq=False)
class OpenElement:
    """An element outside the rows that has begun, and not yet ended."""

    element: Any
    tag: str
    path: str
    """Its path as a `from` would spell it: `$` for a document's root, and "" for the file."""
    number: int = 0
    """Counts the elements outside the rows, in the order in which they begin."""
    namespace_bytes: int = 0
    """The size of the namespace declarations of this element and those around it."""
    held_bytes: int = 0
    """About the memory that this element and those around it hold."""
    began_at: int = 0
    """What `Surroundings.bytes_read` was when it began."""
    partial_matches: list[PathMatch] = field(default_factory=list)
    """The sources whose paths go on below this element."""
    full_matches: list[PathMatch] = field(default_factory=list)
    """The sources whose value this element is."""
    is_taken: bool = False
    """Whether a source takes it, or an element around it."""
    gathered: dict[str, GatheredValues] = field(default_factory=lambda: defaultdict(GatheredValues))
    """The values that each source has reached below it."""
    has_rows: bool = False
    last_row_tag: str | None = None
    """The tag of its last child that was a row."""
    anchors: list[Anchor | None] | None = None
    """The anchors that the rows among its children share, once one has asked for them."""
    first_row: tuple[str, str | None] | None = None
    """The namespace and the prefix of the first row, if this is a document's root."""


class Surroundings:
    """Follows the elements outside the rows of one file as they begin and end."""

    def __init__(self, sources: Sequence[str], waiting: WaitingRows | None) -> None:
        """`sources` are the `from` that start at the root. Their values go to `waiting`."""
        self.open = [OpenElement(element=None, tag="", path="")]
        """The open elements, from the file itself to the innermost."""
        self.bytes_read = 0
        """About how much of the file has been read, with what a DTD's defaults add."""
        self.not_loaded: dict[str, None] = {}
        """The paths of the values that no source takes, in order."""
        self.names_with_content: dict[str, None] = {}
        """The first few elements that have such values, for a message if no row is found."""
        self._sources = sources
        self._waiting = waiting
        self._element_count = 0
        self._paths_with_rows: set[str] = set()
        self._paths_without_rows: set[str] = set()

    def begin(self, element: Any, namespace_bytes: int, held_bytes: int) -> None:
        """Opens an element that is no row. The sizes are those of its own start tag."""
        parent = self.open[-1]
        self._element_count += 1
        path = f"{parent.path}.{_path_step(element, parent.tag)}" if parent.path else "$"
        opened = OpenElement(
            element,
            element.tag,
            path[:_LONGEST_PATH],
            number=self._element_count,
            namespace_bytes=parent.namespace_bytes + namespace_bytes,
            held_bytes=parent.held_bytes + held_bytes,
            began_at=self.bytes_read,
        )
        # Each row's text repeats the namespaces around it.
        if len(self.open) > _MOST_DEPTH or opened.namespace_bytes > _MOST_NAMESPACE_BYTES:
            raise BrokenFile(
                f"outside its rows it has over {_MOST_DEPTH} levels, or 64 KB of namespaces; "
                "check source.file.xml.row_tag"
            )
        self._match_sources(opened, parent)
        self.open.append(opened)
        for key, value in element.items():
            self._see_attribute(opened, key, value)

    def end(self, element: Any) -> None:
        """Closes the innermost element, and passes on the values that were found in it."""
        ended = self.open[-1]
        self.see_text(ended, element.text)
        if len(element):
            self.see_text(ended, element[-1].tail)
        if not ended.path:  # It is the file.
            return
        self.open.pop()
        parent = self.open[-1]
        for match in ended.full_matches:
            if ended.has_rows or self._is_too_large(ended):
                parent.gathered[match.source].mark_too_large()
            else:
                text = etree.tostring(element, encoding="utf-8", with_tail=False)
                parent.gathered[match.source].add(match, text)
        if not ended.partial_matches:
            return
        if ended.has_rows:  # Its values belong to its own rows, and to no others.
            assert self._waiting
            sources = [match.source for match in ended.partial_matches]
            values = {source: ended.gathered[source].to_xml(source) for source in sources}
            self._waiting.add_ended(len(self.open), ended.number, values)
            self._paths_with_rows.add(ended.path)
        elif ended.gathered:
            self._paths_without_rows.add(ended.path)
            if parent.path:  # One document's values are never another's.
                for source, gathered in ended.gathered.items():
                    parent.gathered[source].add_all(gathered)

    def end_all(self) -> None:
        """Ends the elements that are still open, in a file that was read only in part."""
        while len(self.open) > 1:
            self.end(self.open[-1].element)

    def see_text(self, holder: OpenElement, text: str | None) -> None:
        """Lists an element as not loaded, if this text in it is not blank and nothing takes it."""
        if text and not holder.is_taken and text.replace("\ufeff", "").strip():
            self._add_name_with_content(holder)
            self._add_not_loaded(holder.path or "text outside the documents")

    def anchors(self) -> list[Anchor | None]:
        """Returns, for each source, the innermost open element that its path passes through."""
        parent = self.open[-1]
        if parent.anchors is None:
            innermost = {
                match.source: (depth, opened.number)
                for depth, opened in enumerate(self.open)
                for match in opened.partial_matches
            }
            parent.anchors = [innermost.get(source) for source in self._sources]
        return parent.anchors

    def element_to_keep(self) -> Any:
        """Returns the outermost open element that a source needs whole, or None."""
        for opened in self.open:
            if opened.full_matches and not self._is_too_large(opened):
                return opened.element
        return None

    def note_not_loaded(self, findings: Findings) -> None:
        paths = list(self.not_loaded)
        # An invoice without lines gives no row that could hold its number.
        lacking_rows = self._paths_without_rows & (self._paths_with_rows or {"$"})
        paths += [f"{path} where it has no row" for path in sorted(lacking_rows)]
        if paths:
            listed = ", ".join(quote_content(path, 100) for path in paths[:_MOST_NAMED])
            more = ", …" if len(paths) > _MOST_NAMED else ""
            findings.note(
                NoteKind.OUTSIDE_THE_ROWS, f"{listed}{more}; a field's `from` may name such a path"
            )

    def _match_sources(self, opened: OpenElement, parent: OpenElement) -> None:
        """Finds the sources whose paths pass through a new element, or end at it."""
        if not parent.path:  # It is a document's root, where every path starts.
            opened.partial_matches = [
                PathMatch(source, rest=fold_name(source.removeprefix(FROM_ROOT)))
                for source in self._sources
            ]
        for parent_match in parent.partial_matches:
            full_name = full_element_name(opened.element, parent.tag)
            rank = rank_of(opened.tag, full_name, parent.tag)
            match = parent_match.advanced(opened.tag, full_name, rank)
            if match and match.rest:
                opened.partial_matches.append(match)
            elif match:
                opened.full_matches.append(match)
        opened.is_taken = parent.is_taken or bool(opened.full_matches)

    def _see_attribute(self, holder: OpenElement, key: str, value: str) -> None:
        """Gathers an attribute for the sources that name it, or else lists it as not loaded."""
        tag = f"@{key}"
        full_name = full_attribute_name(holder.element, key)
        is_taken = holder.is_taken
        for holder_match in holder.partial_matches:
            match = holder_match.advanced(tag, full_name, rank_of(tag, full_name, holder.tag))
            if match and not match.rest:
                holder.gathered[match.source].add_attribute(match, value)
                is_taken = True
        if is_taken:
            return
        if len(self.open) > 2:  # A root with nothing but attributes is an empty file.
            self._add_name_with_content(holder)
        if value and not key.startswith(XSI):
            self._add_not_loaded(f"{holder.path}.{full_name.removeprefix('@')}")

    def _add_name_with_content(self, holder: OpenElement) -> None:
        if len(self.names_with_content) < _MOST_NAMED:
            self.names_with_content[local_name(holder.tag) or "text"] = None

    def _add_not_loaded(self, path: str) -> None:
        if len(self.not_loaded) < _MOST_PATHS:
            self.not_loaded[path] = None

    def _is_too_large(self, opened: OpenElement) -> bool:
        return self.bytes_read - opened.began_at > 2 * LARGEST_VALUE_BYTES


def _path_step(element: Any, parent_tag: str) -> str:
    """Returns an element's name in a path, with a prefix only if its parent's namespace differs."""
    if element.prefix and namespace_of(element.tag) != namespace_of(parent_tag):
        return f"{element.prefix}:{local_name(element.tag)}"
    return local_name(element.tag)
