"""Reads a HOCON config and its overrides as plain dictionaries, lists and text."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyhocon import ConfigException, ConfigFactory
from pyhocon.config_tree import NoneValue
from pyparsing import ParseBaseException

from icefeed.config.scanner import Document, KeyPath, scan_file, scan_override, scan_text
from icefeed.errors import ConfigError

# pyhocon changes its parser's global state, and two threads would lose parts of their configs.
_parsing = threading.Lock()


@dataclass(frozen=True)
class Tree:
    """A parsed config, with its references resolved."""

    values: dict[str, Any]
    """The raw keys. Every single value is text, or None if it is set to null."""
    referenced_keys: set[str]
    """The first step of the name in each `${...}`."""
    unset_variables: dict[KeyPath, str]
    """By key, the environment variable that it needs and that is not set."""


Config = Path | str | Mapping[str, Any]
"""A config, given as a file, as text, or as a mapping of its keys."""
Overrides = Sequence[str] | Mapping[str, Any]
"""Changes to a config: `key=value` texts as for `--set`, or a mapping of keys."""


def origin_of(config: Config) -> Path:
    """Returns what messages call the config. Its includes are relative to this path."""
    return config if isinstance(config, Path) else Path("The config")


def read_hocon(config: Config, overrides: Overrides = ()) -> Tree:
    """Parses the config with the overrides after it. Raises ConfigError for wrong syntax."""
    document = Document()
    path = origin_of(config)
    if isinstance(config, Path):
        scan_file(config, document)
    else:
        scan_text(config if isinstance(config, str) else _to_hocon(config), path, document)
    if isinstance(overrides, Mapping):
        scan_text(_to_hocon(overrides), Path("The overrides"), document)
    else:
        for setting in overrides:
            scan_override(setting, document)
    unset: dict[KeyPath, str] = {}
    try:
        with _parsing:
            parsed = ConfigFactory.parse_string(document.render(unset))
    except (ConfigException, ParseBaseException) as error:
        if isinstance(config, Path):
            raise ConfigError.at(str(path), _parse_error_message(error)) from error
        raise ConfigError(f"{path}: {_parse_error_message(error)}") from error
    return Tree(_to_plain(parsed, document) or {}, document.referenced_keys(), unset)


def without_nulls(value: Any) -> Any:
    """Returns a deep copy without the keys that are set to null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _to_hocon(value: Any) -> str:
    """Writes a Python value as HOCON, in which a key with dots is a path.

    All text is quoted, so it stays text whatever it holds.
    """
    if isinstance(value, Mapping):
        paths = (".".join(map(_to_hocon, str(key).split("."))) for key in value)
        pairs = zip(paths, map(_to_hocon, value.values()), strict=True)
        return "{" + ", ".join(f"{path} = {item}" for path, item in pairs) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_to_hocon, value))}]"
    return json.dumps(value, default=str)


def _parse_error_message(error: Exception) -> str:
    cause = str(error).partition(" (line")[0]
    if cause.startswith("Cannot resolve"):
        return f"{cause}. Define that key, and check that references do not form a loop."
    return "a value joins text with a list or an object. Put a comma or a new line between them."


def _to_plain(value: Any, document: Document) -> Any:
    """Turns pyhocon's result into plain values, with the scanner's tokens swapped back."""
    if isinstance(value, dict):
        # ConfigTree's own `items` would take each key for a path.
        return {document.restored_key(k): _to_plain(v, document) for k, v in dict.items(value)}
    if isinstance(value, list):
        return [_to_plain(item, document) for item in value]
    if value is None or isinstance(value, NoneValue):
        return None
    return document.restored_text(str(value))
