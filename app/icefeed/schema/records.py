"""Puts records, one at a time, into the schema's shape, with text at the leaves.

This is the careful path of every format, and the definition of what the fast ones must give.
"""

import base64
import re
from typing import Any

import pyarrow as pa

from icefeed.schema.causes import BadRow, BadValue, RejectCode, unknown_field_cause
from icefeed.schema.json_text import holds_json, json_text, parse_json, unwrap_json_blob
from icefeed.schema.names import match_members
from icefeed.schema.text import (
    Blob,
    Cell,
    DoubtfulCell,
    JoinedXmlText,
    JsonText,
    NotJsonText,
    Number,
    XmlElement,
    XmlText,
)
from icefeed.schema.types import (
    BINARY,
    TAKE_ANY_TEXT,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    Type,
    dotted_name,
    only_fed,
    plain_arrow,
)
from icefeed.schema.values import parse_bytes

ABSENT = "\0icefeed: absent\0"
"""Stands for a field that has a default, in a record that lacks it."""

_SURROGATE = re.compile("[\ud800-\udfff]")


def shaped_arrow_type(type_: Type) -> pa.DataType:
    """Returns the Arrow type of what a Shaper makes of values of this type."""
    return plain_arrow(only_fed(type_), lambda _scalar: pa.string())


class Shaper:
    """Gives a record's values the names and the nesting of their fields, with text for each scalar.

    Converting that text is left to a `Conformer`. A value of the wrong shape raises BadRow. In each
    method, `path` is the dotted name of the field or struct.
    """

    def __init__(self, unknown: set[str], refuses_unknown: bool) -> None:
        """The names of members outside the schema are added to `unknown`.

        With `refuses_unknown`, a value in such a member raises BadRow.
        """
        self._unknown = unknown
        self._refuses_unknown = refuses_unknown

    def shaped(self, value: Any, field: Field, path: str) -> Any:
        """Shapes one value. A map becomes a list of pairs."""
        if value is None or is_null_word(value, field):
            return None
        type_ = field.type
        if isinstance(type_, Scalar):
            if type(value) is XmlElement and (value.text or value.is_leaf) and not field.as_json:
                return self.shaped(self._element_text(value, path), field, path)
            return _leaf_text(value, field, path)
        value = as_container(value, type_, path)
        if isinstance(type_, Struct):
            return self.row(value, type_, path)
        if isinstance(type_, Array):
            return [self.shaped(element, type_.item, path) for element in value]
        return [
            (checked_text(k, path), self.shaped(v, type_.value, path)) for k, v in value.items()
        ]

    def _element_text(self, element: XmlElement, path: str) -> Any:
        """Returns the value of an XML element whose field is a scalar.

        That is its text or, if it has nothing else, its attribute `value`, as in `<size
        value="1"/>`. Any other attribute or child counts as outside the schema.
        """
        if element.text is None and len(element) == 1 and element.KEY in element:
            return element[element.KEY]
        text_key = element.KEY if element.text else None
        others = {key: value for key, value in element.items() if key != text_key}
        self.members(others, Struct(()), path)
        return element.text

    def row(self, record: dict[str, Any], struct: Struct, path: str) -> dict[str, Any]:
        """Shapes a record. The fields that it lacks are not in the result."""
        values, _ = self.members(record, struct, path)
        fields = struct.by_name
        return {
            name: self.shaped(value, fields[name], dotted_name(path, name))
            for name, value in values.items()
        }

    def members(
        self, record: dict[str, Any], struct: Struct, path: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the values by their fields' names, unshaped, and the members without a field."""
        values, rest = match_members(record, struct, path)
        for name, value in rest.items():
            self._unknown.add(dotted_name(path, name))
            if self._refuses_unknown and value is not None:
                raise unknown_field_cause(dotted_name(path, name))
        return values, rest


def is_null_word(value: Any, field: Field) -> bool:
    """Whether the value is one of the field's `null_values`, spaces aside."""
    if not (field.null_values and isinstance(value, str | bool)):
        return False
    return _text_or_json(value).strip(" ") in (word.strip(" ") for word in field.null_values)


def mark_absent(shaped: Any, type_: Type) -> Any:
    """Puts ABSENT into a shaped value for each field that it lacks and that has a default."""
    match type_:
        case Struct() if shaped is not None:
            given = {name: mark_absent(v, type_.by_name[name].type) for name, v in shaped.items()}
            return {field.name: ABSENT for field in type_.fed if field.default is not None} | given
        case Array(item) if shaped:
            return [mark_absent(element, item.type) for element in shaped]
        case Map(_, value) if shaped:
            return [(key, mark_absent(item, value.type)) for key, item in shaped]
    return shaped


def as_container(value: Any, type_: Struct | Array | Map, path: str) -> Any:
    """Returns the object or array that the value is, or holds as text. Else raises BadRow."""
    text = unwrap_json_blob(value)
    if holds_json(text):
        value = parse_json(text, path)
    elif isinstance(value, XmlElement | XmlText):
        value = (
            _xml_items(value, type_.item.type)
            if isinstance(type_, Array)
            else XmlElement.wrap_text(value)
        )
    if isinstance(value, list if isinstance(type_, Array) else dict):
        return value
    expected = "an array" if isinstance(type_, Array) else "an object"
    raise BadValue(f"is not {expected}").as_bad_row(_text_or_json(value), path)


def _xml_items(value: XmlElement | XmlText, item: Type) -> list[Any]:
    """Returns the items of an array that is read from XML.

    XML has no arrays: an element is there once or more, alone or inside a wrapper.
    """
    if isinstance(value, XmlElement) and len(value) == 1 and value.text is None:
        ((name, inner),) = value.items()
        if not (isinstance(item, Struct) and item.reads(name)):
            return inner if isinstance(inner, list) else [inner]
    return [value]


def checked_text(text: str, path: str | None) -> str:
    """Returns the text as it is. Raises BadRow if it cannot be stored as UTF-8."""
    if not text.isascii() and _SURROGATE.search(text):
        reason = "the text is not UTF-8, or holds half of a surrogate pair"
        raise BadRow(path, reason, RejectCode.ENCODING)
    return text


def _leaf_text(value: Any, field: Field, path: str) -> str:
    """Returns the text of a scalar field's value. For a binary field, that is base64."""
    if type(value) is DoubtfulCell:
        raise BadRow(path, value.reason, value.code)
    if type(value) is JoinedXmlText and field.type not in TAKE_ANY_TEXT:
        raise BadValue("is text with elements inside it, which only a string takes").as_bad_row(
            value, path
        )
    if field.type == BINARY:
        return value if type(value) is Blob else _as_base64(value, field, path)
    if type(value) is Blob:
        try:
            value = base64.b64decode(value).decode()
        except UnicodeDecodeError as error:
            reason = "its bytes are not UTF-8 text; a binary field keeps them"
            raise BadRow(path, reason, RejectCode.ENCODING) from error
    if field.as_json:
        return checked_text(_as_json(value, field, path), path)
    return checked_text(value if isinstance(value, str) else json_text(value), path)


def _text_or_json(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value)


def _as_base64(value: Any, field: Field, path: str) -> str:
    text = _text_or_json(value)
    try:
        return base64.b64encode(parse_bytes(text, field.format)).decode()
    except BadValue as error:
        raise error.as_bad_row(text, path) from error


def _as_json(value: Any, field: Field, path: str) -> str:
    """Returns the JSON text for a field of type json.

    Text that holds an object or array is taken for that value, and so is any JSON in a CSV cell or
    in a column of JSON. Other text becomes a JSON string.
    """
    is_json = type(value) in (Cell, JsonText) or holds_json(value)
    if is_json and type(value) is not NotJsonText:
        try:
            parsed = parse_json(value, path)
        except BadRow as cause:
            if cause.code != RejectCode.INVALID_JSON:
                raise BadRow(path, cause.reason, cause.code) from cause
        else:
            is_nan_or_infinity = isinstance(parsed, Number) and not parsed[-1].isdigit()
            if not is_nan_or_infinity:
                value = parsed
    try:
        return json_text(value, field.lowercase_keys)
    except BadRow as cause:
        raise BadRow(path, f"in lower case, {cause.reason}", cause.code) from cause
