"""JSON to values and back. Numbers keep their spelling, so that `conform` decides what fits."""

import json
from typing import Any

from icefeed.schema.text import Misfit, Number, shown

DEEPEST = 100
TOO_DEEP = f"the JSON is nested too deeply: over {DEEPEST} levels"


def parse_json(text: str, field: str | None = None) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Misfit(field, f"not valid JSON: {error.msg} (character {error.pos + 1})") from error
    except RecursionError as error:
        raise Misfit(field, TOO_DEEP) from error
    if len(text) > 2 * DEEPEST and text.count("{") + text.count("[") > DEEPEST:
        _check_depth(value, field)
    return value


def holds_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "["))


def json_text(value: Any, lowercase_keys: bool = False) -> str:
    match value:
        case Number() if value[-1].isdigit():  # JSON has no NaN or Infinity.
            return str(value)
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
    raise Misfit(field, TOO_DEEP)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if record[name] != value:
                raise Misfit(None, f"the key {shown(name)} appears twice, with different values")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=Number, parse_float=Number, parse_constant=Number
)
