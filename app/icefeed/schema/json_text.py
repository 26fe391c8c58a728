"""Parses and writes JSON. Numbers keep their spelling, so that `conform` decides what fits."""

import json
from base64 import b64decode
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.text import Blob, JsonText, NotJsonText, Number, UnionBranch

DEEPEST = 100
MOST_VALUES = 1_000_000
CHECKED_JSON = pa.struct([("\1icefeed: json", pa.string())])
"""The type of a column whose text is what `json_text` would write, and need not be parsed again."""
UNPARSED_JSON = pa.struct([("\1icefeed: unparsed json", pa.string())])
"""The type of a column whose values are given as JSON text, and may so be of any kind."""
TOO_MANY_VALUES = f"it has over {MOST_VALUES:,} values"
TOO_DEEP = f"the JSON is nested too deeply: over {DEEPEST} levels"


def parse_json(text: str, field: str | None = None) -> Any:
    """Parses JSON, with a `Number` for each number. Raises BadRow, which names `field`."""
    if len(text) > MOST_VALUES and has_too_many_values(text.encode(errors="replace")):
        raise BadRow(field, TOO_MANY_VALUES, RejectCode.TOO_LARGE)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON: {error.msg} (character {error.pos + 1})"
        raise BadRow(field, reason, RejectCode.INVALID_JSON) from error
    except RecursionError as error:
        raise BadRow(field, TOO_DEEP, RejectCode.TOO_LARGE) from error
    if len(text) > 2 * DEEPEST and text.count("{") + text.count("[") > DEEPEST:
        _check_depth(value, field)
    return value


def as_unparsed_json(texts: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([texts], type=UNPARSED_JSON, mask=texts.is_null())


def parsed_or_text(text: str) -> Any:
    """Returns the value that the text holds as JSON, or else the text.

    A field that wants JSON then parses it again, and rejects the row if that is too large or deep.
    """
    try:
        value = parse_json(text)
    except BadRow:
        return text
    return NotJsonText(value) if holds_json(value) else value


def outside_strings(text: bytes | memoryview) -> tuple[Any, Any]:
    """Returns the bytes of some JSON, and for each whether it lies outside the strings.

    Both are NumPy arrays. Escaped quotes and backslashes are blanked out.
    """
    data = np.frombuffer(text, np.uint8)
    if (data == ord("\\")).any():
        data = np.frombuffer(bytes(text).replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    return data, ~np.logical_xor.accumulate(data == ord('"'))


def has_too_many_values(text: bytes | memoryview) -> bool:
    """Whether the JSON has over MOST_VALUES values, which is found without parsing it.

    Once parsed, each value takes about 100 times the room of `1,`.
    """
    if len(text) <= MOST_VALUES:
        return False
    data, is_outside = outside_strings(text)
    return sum(int(np.count_nonzero((data == mark) & is_outside)) for mark in b",[{") > MOST_VALUES


def holds_json(value: Any) -> bool:
    """Whether the value is text that starts as a JSON object or array does."""
    return isinstance(value, str) and value.lstrip().startswith(("{", "["))


def unwrap_json_blob(value: Any) -> Any:
    """Returns the text of a Blob that holds JSON, as a message's body does, or else the value."""
    if type(value) is not Blob:
        return value
    text = b64decode(value).decode(errors="surrogateescape")
    return text if holds_json(text) else value


def json_text(value: Any, lowercase_keys: bool = False) -> str:
    """Writes a record's value as compact JSON, with numbers as they were written."""
    match value:
        case Number() if value[-1].isdigit():  # JSON has no NaN or Infinity.
            return str(value)
        case JsonText():
            return json_text(parsed_or_text(str(value)), lowercase_keys)
        case UnionBranch():
            return json_text(value.wrapped(), lowercase_keys)
        case dict():
            pairs = _with_lowercase_keys(value).items() if lowercase_keys else value.items()
            members = [f"{json_text(k)}:{json_text(v, lowercase_keys)}" for k, v in pairs]
            return "{" + ",".join(members) + "}"
        case list():
            return "[" + ",".join([json_text(item, lowercase_keys) for item in value]) + "]"
    return json.dumps(value, ensure_ascii=False)


def _with_lowercase_keys(record: dict[str, Any]) -> dict[str, Any]:
    return _object_without_conflicts([(key.lower(), value) for key, value in record.items()])


def _check_depth(value: Any, field: str | None) -> None:
    """Raises BadRow if the value is nested over DEEPEST levels deep."""
    level = [value]
    for _ in range(DEEPEST):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [
            child
            for children in members
            if not isinstance(children, str)
            for child in children or ()
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise BadRow(field, TOO_DEEP, RejectCode.TOO_LARGE)


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object. Raises BadRow if a key is there twice, with different values."""
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if json_text(record[name]) != json_text(value):  # As `str`, 1 would equal "1".
                reason = f"the key {quote_content(name)} appears twice, with different values"
                raise BadRow(None, reason, RejectCode.DUPLICATE_KEY)
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object_without_conflicts,
    parse_int=Number,
    parse_float=Number,
    parse_constant=Number,
)
