"""JSON to values and back. Numbers keep their spelling, so that `conform` decides what fits."""

import json
from base64 import b64decode
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.text import Blob, Number, UnionBranch

DEEPEST = 100
MOST_VALUES = 1_000_000
CHECKED_JSON = pa.struct([("\1icefeed: json", pa.string())])
"""Holds what `json_text` would write, so that it need not be parsed again."""
TOO_MANY_VALUES = f"it has over {MOST_VALUES:,} values"
TOO_DEEP = f"the JSON is nested too deeply: over {DEEPEST} levels"


def parse_json(text: str, field: str | None = None) -> Any:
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


def outside_strings(text: bytes | memoryview) -> tuple[Any, Any]:
    """The bytes, and for each whether it lies outside the strings."""
    data = np.frombuffer(text, np.uint8)
    if (data == ord("\\")).any():
        data = np.frombuffer(bytes(text).replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    return data, ~np.logical_xor.accumulate(data == ord('"'))


def has_too_many_values(text: bytes | memoryview) -> bool:
    """Parsed, each takes about 100 times the room of `1,`."""
    if len(text) <= MOST_VALUES:
        return False
    data, is_outside = outside_strings(text)
    return sum(int(np.count_nonzero((data == mark) & is_outside)) for mark in b",[{") > MOST_VALUES


def holds_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "["))


def unwrap_json_blob(value: Any) -> Any:
    """The text of bytes that hold JSON, as a message's body does. Anything else stays."""
    if type(value) is Blob and holds_json(
        text := b64decode(value).decode(errors="surrogateescape")
    ):
        return text
    return value


def json_text(value: Any, lowercase_keys: bool = False) -> str:
    match value:
        case Number() if value[-1].isdigit():  # JSON has no NaN or Infinity.
            return str(value)
        case UnionBranch():
            return json_text(value.wrapped(), lowercase_keys)
        case dict():
            pairs = _lowered(value).items() if lowercase_keys else value.items()
            members = [f"{json_text(k)}:{json_text(v, lowercase_keys)}" for k, v in pairs]
            return "{" + ",".join(members) + "}"
        case list():
            return "[" + ",".join([json_text(item, lowercase_keys) for item in value]) + "]"
    return json.dumps(value, ensure_ascii=False)


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return _object([(key.lower(), value) for key, value in record.items()])


def _check_depth(value: Any, field: str | None) -> None:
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


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if record[name] != value:
                reason = f"the key {quote_content(name)} appears twice, with different values"
                raise BadRow(None, reason, RejectCode.DUPLICATE_KEY)
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=Number, parse_float=Number, parse_constant=Number
)
