"""Helpers for a config's raw keys, which are not validated yet and may have any shape.

The rules that span several keys work on these, so that their mistakes are reported together with
those in single keys. A rule passes over a value of the wrong shape, which validation reports.
"""

from contextlib import suppress
from typing import Any

from icefeed.config import values

RawKeys = dict[str, Any]


def get_section(parent: RawKeys, key: str) -> RawKeys:
    """Returns the object under the key, or an empty one if the key holds no object."""
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def ensure_section(parent: RawKeys, key: str) -> RawKeys:
    """Returns what `get_section` does, but first adds an empty object if the key is missing."""
    parent.setdefault(key, {})
    return get_section(parent, key)


def get_choice(section: RawKeys, key: str) -> str:
    """Returns the key's value in lower case, or "" if it is not set."""
    return str(section.get(key) or "").lower()


def is_on(section: RawKeys, key: str) -> bool:
    """Whether the key is set to true, in any spelling."""
    with suppress(ValueError):
        return values.flag(section.get(key))
    return False
