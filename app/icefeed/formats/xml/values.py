"""Turns an element into the value of a record."""

from typing import Any

from icefeed.formats.plan import MOST_COLUMNS
from icefeed.formats.xml.events import XML_NAMESPACE, XSI
from icefeed.formats.xml.names import (
    ElementNames,
    Place,
    full_attribute_name,
    full_element_name,
    local_name,
)
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.json_text import DEEPEST, TOO_DEEP
from icefeed.schema.text import JoinedXmlText, XmlElement, XmlText
from icefeed.schema.types import fold_name

Value = XmlElement | str | None

_TYPE = f"{XSI}type"
_SPACE = f"{{{XML_NAMESPACE}}}space"
_BUILT_IN_TYPE_NAMESPACES = (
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


class ElementConverter:
    """Converts elements to values, and teaches `names` the places that it meets on the way."""

    def __init__(self, names: ElementNames, has_schema: bool) -> None:
        self._names = names
        self._has_schema = has_schema

    def row(self, element: Any) -> dict[str, Any]:
        """Converts a row's element to a record. Raises BadRow."""
        record = XmlElement.wrap_text(self.value(element, self._names.top(element.tag))) or {}
        if len(record) > MOST_COLUMNS:
            reason = f"it has over {MOST_COLUMNS:,} names; put them in a map"
            raise BadRow(None, reason, RejectCode.TOO_LARGE)
        return record

    def value(self, element: Any, place: Place, depth: int = 0, keeps_space: bool = False) -> Value:
        """Returns an element's text or, if it has attributes or children, an `XmlElement`."""
        if depth > DEEPEST:
            raise BadRow(None, TOO_DEEP.replace("JSON", "XML"), RejectCode.TOO_LARGE)
        if place.doubt:
            raise BadRow(None, place.doubt, RejectCode.AMBIGUOUS)
        attributes = element.items()
        if not (attributes or len(element)):
            text = element.text
            if not text:
                return None
            if not place.has_text and text.strip():
                self._names.see_text(place)
            return _content(text, keeps_space) if "\n" in text else XmlText(text)
        members: dict[str, list[Any]] = {}
        attributes_by_key: dict[str, Place] = {}
        for name, text in attributes:
            if name.startswith(XSI) and not _is_xsi_data(name, element, place):
                continue
            if name == _SPACE:
                keeps_space = text == "preserve"
            attribute = place.attributes.get(name)
            if attribute is None:
                attribute = self._names.add(place, f"@{name}", full_attribute_name(element, name))
            if attribute.doubt:
                raise BadRow(None, attribute.doubt, RejectCode.AMBIGUOUS)
            attributes_by_key[attribute.key] = attribute
            members.setdefault(attribute.key, []).append(XmlText(text) or None)
        text = element.text
        has_text = bool(text and not text.isspace())
        for child in element:
            child_place = place.elements.get(child.tag)
            if child_place is None:
                child_place = self._names.add(place, child.tag, full_element_name(child, place.tag))
            if child_place.key in attributes_by_key:
                self._names.keep_apart(attributes_by_key[child_place.key])
            value = self.value(child, child_place, depth + 1, keeps_space)
            members.setdefault(child_place.key, []).append(value)
            if not has_text:
                tail = child.tail
                has_text = bool(tail and not tail.isspace())
        return self._combined(element, place, members, has_text, keeps_space)

    def _combined(
        self,
        element: Any,
        place: Place,
        members: dict[str, list[Any]],
        has_text: bool,
        keeps_space: bool,
    ) -> Value:
        """Combines an element's own text with the values of its attributes and children."""
        if has_text and not place.has_text:
            self._names.see_text(place)
        text = None
        is_leaf = not len(element)
        if is_leaf and has_text:
            text = _content(element.text, keeps_space)
        elif has_text or (not is_leaf and self._is_text_in_markup(element, place)):
            text = _mixed_content(element, keeps_space)
        if text and not is_leaf and self._is_only_text(element, place):
            return text
        if not members:
            if text and not self._has_schema and _is_declared_string(text, element):
                return str(text)  # Inference never takes a plain string for a number.
            return text
        if text is not None:
            if XmlElement.KEY in members:  # An attribute or child of that name gets its full name.
                prefix = "@" if element.get(XmlElement.KEY) is not None else ":"
                members[prefix + XmlElement.KEY] = members[XmlElement.KEY]
            members[XmlElement.KEY] = [text]
        for name, source in place.schema.full_name_sources.items():
            # Without a null, the field would fall back on its own name, which means something else.
            keys = set(map(fold_name, members))
            if name in keys and fold_name(source) not in keys:
                members[source] = [None]
        value = XmlElement(
            {key: values[0] if len(values) == 1 else values for key, values in members.items()}
        )
        value.text = text
        value.is_leaf = is_leaf
        return value

    def _is_only_text(self, element: Any, place: Place) -> bool:
        """Whether the text of mixed content is all that it says, so that its markup is no field."""
        if place.parent is None or element.keys() or not _has_only_markup(element):
            return False
        if not self._has_schema:
            return True
        schema = place.schema
        if not schema.is_text or schema.children:
            return False
        return not any(inner.keys() for inner in element.iter())

    def _is_text_in_markup(self, element: Any, place: Place) -> bool:
        """Whether children without text around them are one text, as in a title all in italics.

        Records in the place that it lacked text, since a later row may change the answer.
        """
        schema = place.schema
        if place.parent is None and not place.full_name:  # It is the row.
            return False
        if self._has_schema and not schema.is_text:
            # A column that was inferred from mixed content has `value` beside the markup.
            return XmlElement.KEY in schema.children and _has_only_markup(element)
        place.lacked_text = True
        if place.has_text:
            self._names.remember(place)
        if len(element) == 1:
            if _has_only_markup(element):
                return schema.is_text or place.has_text
            return place.has_text and schema.is_text and not len(element[0])
        if schema.is_array or not _has_only_markup(element):
            return False
        # `<a>1</a><b>2</b>` may as well be two fields.
        is_spaced = any(child.tail == " " for child in element)
        has_blocks = all(local_name(child.tag) in _BLOCKS for child in element)
        return place.has_text or (schema.is_text and (is_spaced or has_blocks))


def _is_xsi_data(name: str, element: Any, place: Place) -> bool:
    """Whether an attribute of `xsi` says something of the data, and not just of its spelling."""
    if name != _TYPE:
        return False
    schema = place.schema
    if schema.is_array and len({child.tag for child in element}) == 1:
        is_wrapper = fold_name(local_name(element[0].tag)) not in schema.children
        if is_wrapper and len(element.keys()) == 1:
            return False
    if any(key == "type" or key.endswith(":type") for key in schema.children):
        return True
    if schema.is_map or (schema.is_text and not len(element)):
        return False
    return _built_in_type(element) is None and element.get(f"{XSI}nil") is None


def _is_declared_string(text: str, element: Any) -> bool:
    """Whether text that might pass for a number is a string by the element's `xsi:type`."""
    return not text[0].isalpha() and _built_in_type(element) == "string"


def _built_in_type(element: Any) -> str | None:
    """Returns the name in `xsi:type`, if it is a type of XML Schema itself or of SOAP."""
    prefix, _, name = element.get(_TYPE, "").strip().rpartition(":")
    namespace = element.nsmap.get(prefix or None)
    is_built_in = namespace in _BUILT_IN_TYPE_NAMESPACES if namespace else prefix in ("xs", "xsd")
    return str(name) if is_built_in else None


def _has_only_markup(element: Any) -> bool:
    """Whether all its children have the names of markup."""
    return all(local_name(child.tag).lower() in _MARKUP for child in element)


def _mixed_content(element: Any, keeps_space: bool) -> XmlText | None:
    """Returns an element's text at any depth, as JoinedXmlText if it has several pieces."""
    text = _content(_all_text(element), keeps_space)
    if text and sum(not piece.isspace() for piece in element.itertext()) > 1:
        return JoinedXmlText(text)
    return text


def _all_text(element: Any) -> str:
    """Returns the text at any depth, with a line feed where only a break or block parts words."""
    parts: list[str] = []
    needs_break = False

    def add(text: str | None) -> None:
        nonlocal needs_break
        if text:
            if needs_break and parts and not (parts[-1][-1].isspace() or text[0].isspace()):
                parts.append("\n")
            parts.append(text)
            needs_break = False

    def walk(parent: Any) -> None:
        nonlocal needs_break
        add(parent.text)
        for child in parent:
            is_block = local_name(child.tag).lower() in _BLOCKS
            needs_break |= is_block
            walk(child)
            needs_break |= is_block
            add(child.tail)

    walk(element)
    return "".join(parts)


def _content(text: str, keeps_space: bool) -> XmlText | None:
    """Returns the text without the line feeds and indentation around it."""
    if "\n" in text and not keeps_space:
        stripped = text.lstrip(_BLANKS)
        if "\n" in text[: len(text) - len(stripped)]:
            text = stripped
        stripped = text.rstrip(_BLANKS)
        if "\n" in text[len(stripped) :]:
            text = stripped
    return XmlText(text) or None
