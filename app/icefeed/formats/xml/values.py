"""Turns an element into the value of a record."""

from typing import Any

from icefeed.formats.plan import MOST_COLUMNS
from icefeed.formats.xml.events import XML_NAMESPACE
from icefeed.formats.xml.names import (
    ElementNames,
    Place,
    attribute_name,
    element_name,
    local_name,
)
from icefeed.schema.json_text import DEEPEST, TOO_DEEP
from icefeed.schema.text import BadRow, Code, Content, Element, JoinedContent
from icefeed.schema.types import folded

Value = Element | str | None

_SCHEMA_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"
_TYPE = f"{_SCHEMA_INSTANCE}type"
_SPACE = f"{{{XML_NAMESPACE}}}space"
_OF_BUILT_IN_TYPES = (
    "http://www.w3.org/2001/XMLSchema",
    "http://schemas.xmlsoap.org/soap/encoding/",
)
_BLANKS = " \t\r\n"
# How HTML, JATS, DocBook and TEI mark up text.
_BLOCKS = frozenset(
    [
        "br",
        "p",
        "div",
        "li",
        "para",
        "break",
        "h1",
        "h2",
        "h3",
        "h4",
        "h5",
        "h6",
        "ul",
        "ol",
        "blockquote",
        "pre",
    ]
)
_MARKUP = _BLOCKS | frozenset(
    [
        "a",
        "b",
        "i",
        "u",
        "em",
        "strong",
        "sub",
        "sup",
        "span",
        "small",
        "tt",
        "italic",
        "bold",
        "underline",
        "sc",
        "monospace",
        "emphasis",
        "hi",
    ]
)


class Values:
    def __init__(self, names: ElementNames, has_schema: bool) -> None:
        self._names = names
        self._has_schema = has_schema

    def row(self, element: Any) -> dict[str, Any]:
        record = Element.of(self.of(element, self._names.top(element.tag))) or {}
        if len(record) > MOST_COLUMNS:
            reason = f"it has over {MOST_COLUMNS:,} names; put them in a map"
            raise BadRow(None, reason, Code.TOO_LARGE)
        return record

    def of(self, element: Any, place: Place, depth: int = 0, keeps_space: bool = False) -> Value:
        if depth > DEEPEST:
            raise BadRow(None, TOO_DEEP.replace("JSON", "XML"), Code.TOO_LARGE)
        if place.doubt:
            raise BadRow(None, place.doubt, Code.AMBIGUOUS)
        attributes = element.items()
        if not (attributes or len(element)):
            if not (text := element.text):
                return None
            if not place.has_text and text.strip():
                self._names.see_text(place)
            return _content(text, keeps_space) if "\n" in text else Content(text)
        members: dict[str, list[Any]] = {}
        given: dict[str, Place] = {}
        for name, text in attributes:
            if name.startswith(_SCHEMA_INSTANCE) and not _is_a_field(name, element, place):
                continue
            if name == _SPACE:
                keeps_space = text == "preserve"
            own = place.attributes.get(name) or self._names.add(
                place, f"@{name}", attribute_name(element, name)
            )
            if own.doubt:
                raise BadRow(None, own.doubt, Code.AMBIGUOUS)
            given[own.key] = own
            members.setdefault(own.key, []).append(Content(text) or None)
        has_text = bool((text := element.text) and not text.isspace())
        for child in element:
            if (below := place.elements.get(child.tag)) is None:
                below = self._names.add(place, child.tag, element_name(child, place.tag))
            if below.key in given:
                self._names.meet(given[below.key])
            value = self.of(child, below, depth + 1, keeps_space)
            members.setdefault(below.key, []).append(value)
            has_text = has_text or bool((tail := child.tail) and not tail.isspace())
        return self._whole(element, place, members, has_text, keeps_space)

    def _whole(
        self,
        element: Any,
        place: Place,
        members: dict[str, list[Any]],
        has_text: bool,
        keeps_space: bool,
    ) -> Value:
        """Puts the element's own text beside its members."""
        if has_text and not place.has_text:
            self._names.see_text(place)
        own = None
        is_leaf = not len(element)
        if is_leaf and has_text:
            own = _content(element.text, keeps_space)
        elif has_text or (not is_leaf and self._is_all_markup(element, place)):
            own = _content(_all_text(element), keeps_space)
            if own and sum(not piece.isspace() for piece in element.itertext()) > 1:
                own = JoinedContent(own)
        if own and not is_leaf and self._is_only_text(element, place):
            return own
        is_inferred = own and not (self._has_schema or members)
        if is_inferred and not str(own)[0].isalpha() and _built_in_type(element) == "string":
            return str(own)  # Inference takes a plain string for no number.
        if not members:
            return own
        if own is not None:
            if Element.KEY in members:
                rival = "@" if element.get(Element.KEY) is not None else ":"
                members[rival + Element.KEY] = members[Element.KEY]
            members[Element.KEY] = [own]
        for name, source in place.wanted.only_full.items():
            # Else the field would fall back on its own name, which means something else.
            keys = set(map(folded, members))
            if name in keys and folded(source) not in keys:
                members[source] = [None]
        value = Element({key: some[0] if len(some) == 1 else some for key, some in members.items()})
        value.text = own
        value.is_leaf = is_leaf
        return value

    def _is_only_text(self, element: Any, place: Place) -> bool:
        """Whether the text of mixed content is all that it says, so that its markup is no field."""
        if place.parent is None or element.keys() or not _has_markup(element):
            return False
        if not self._has_schema:
            return True
        wanted = place.wanted
        return wanted.is_text and not wanted.children and not any(e.keys() for e in element.iter())

    def _is_all_markup(self, element: Any, place: Place) -> bool:
        """Whether children without text around them are one text, as a title that is all italic."""
        wanted = place.wanted
        if place.parent is None and not place.full_name:  # It is the row.
            return False
        if self._has_schema and not wanted.is_text:
            # A column that was inferred from mixed content has `value` beside the markup.
            return Element.KEY in wanted.children and _has_markup(element)
        place.lacked_text = True
        if place.has_text:
            self._names.remember(place)
        if len(element) == 1:
            if _has_markup(element):
                return wanted.is_text or place.has_text
            return place.has_text and wanted.is_text and not len(element[0])
        if wanted.is_array or not _has_markup(element):
            return False
        # `<a>1</a><b>2</b>` may as well be two fields.
        is_spaced = any(child.tail == " " for child in element)
        has_blocks = all(local_name(child.tag) in _BLOCKS for child in element)
        return place.has_text or (wanted.is_text and (is_spaced or has_blocks))


def _is_a_field(name: str, element: Any, place: Place) -> bool:
    """Whether an attribute of `xsi` says something of the data, and not just of its spelling."""
    if name != _TYPE:
        return False
    wanted = place.wanted
    if wanted.is_array and len({child.tag for child in element}) == 1:
        is_wrapper = folded(local_name(element[0].tag)) not in wanted.children
        if is_wrapper and len(element.keys()) == 1:
            return False
    if any(one == "type" or one.endswith(":type") for one in wanted.children):
        return True
    if wanted.is_map or (wanted.is_text and not len(element)):
        return False
    return _built_in_type(element) is None and element.get(f"{_SCHEMA_INSTANCE}nil") is None


def _built_in_type(element: Any) -> str | None:
    """Returns the name in `xsi:type`, if it is a type of XML Schema itself or of SOAP."""
    prefix, _, name = element.get(_TYPE, "").strip().rpartition(":")
    namespace = element.nsmap.get(prefix or None)
    is_built_in = namespace in _OF_BUILT_IN_TYPES if namespace else prefix in ("xs", "xsd")
    return str(name) if is_built_in else None


def _has_markup(element: Any) -> bool:
    """Whether all its children have the names of markup."""
    return all(local_name(child.tag).lower() in _MARKUP for child in element)


def _all_text(element: Any) -> str:
    """Returns the text at any depth, with a line feed where only a break or block parts words."""
    parts: list[str] = []
    is_parted = False

    def add(text: str | None) -> None:
        nonlocal is_parted
        if text:
            if is_parted and parts and not (parts[-1][-1].isspace() or text[0].isspace()):
                parts.append("\n")
            parts.append(text)
            is_parted = False

    def walk(parent: Any) -> None:
        nonlocal is_parted
        add(parent.text)
        for child in parent:
            is_block = local_name(child.tag).lower() in _BLOCKS
            is_parted |= is_block
            walk(child)
            is_parted |= is_block
            add(child.tail)

    walk(element)
    return "".join(parts)


def _content(text: str, keeps_space: bool) -> Content | None:
    """Returns the text without the line feeds and indentation around it."""
    if "\n" in text and not keeps_space:
        if "\n" in text[: len(text) - len(rest := text.lstrip(_BLANKS))]:
            text = rest
        if "\n" in text[len(rest := text.rstrip(_BLANKS)) :]:
            text = rest
    return Content(text) or None
