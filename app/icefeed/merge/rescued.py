"""Joins a row's `_rescued_data` with that of a record which changes only part of the row."""

from typing import Any

from icefeed.schema.causes import BadRow
from icefeed.schema.json_text import json_text, parse_json
from icefeed.schema.rescue import RESCUED
from icefeed.storage.files import escape_surrogates


def joined_rescues(older: str | None, newer: str) -> str:
    """Returns JSON with the fields of both. A field that both have gets the newer value."""
    if older is None or older == newer:
        return newer
    return escape_surrogates(json_text(_joined(_as_object(older), _as_object(newer))))


def _as_object(text: str) -> dict[str, Any]:
    """Parses the column's text. If a record brought its own, that may be no JSON object."""
    try:
        value = parse_json(text)
    except BadRow:
        return {RESCUED.name: text}
    return value if isinstance(value, dict) else {RESCUED.name: text}


def _joined(older: Any, newer: Any) -> Any:
    if not (isinstance(older, dict) and isinstance(newer, dict)):
        return newer
    return older | {name: _joined(older.get(name), value) for name, value in newer.items()}
