"""A HOCON file and its overrides as plain dictionaries, lists and text."""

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
    values: dict[str, Any]
    """A key that is set to null has None."""
    referenced_keys: set[str]
    unset_variables: dict[KeyPath, str]


Config = Path | str | Mapping[str, Any]
"""A file, its text, or its keys."""
Overrides = Sequence[str] | Mapping[str, Any]
"""As `--set` takes them, or by key."""


def origin_of(config: Config) -> Path:
    return config if isinstance(config, Path) else Path("The config")


def read_hocon(config: Config, overrides: Overrides = ()) -> Tree:
    document, path = Document(), origin_of(config)
    if isinstance(config, Path):
        scan_file(config, document)
    else:
        scan_text(config if isinstance(config, str) else _text(config), path, document)
    if isinstance(overrides, Mapping):
        scan_text(_text(overrides), Path("The overrides"), document)
    else:
        for setting in overrides:
            scan_override(setting, document)
    unset: dict[KeyPath, str] = {}
    try:
        with _parsing:
            parsed = ConfigFactory.parse_string(document.render(unset))
    except (ConfigException, ParseBaseException) as error:
        if isinstance(config, Path):
            raise ConfigError.at(str(path), _explained(error)) from error
        raise ConfigError(f"{path}: {_explained(error)}") from error
    return Tree(_plain(parsed, document) or {}, document.referenced_keys(), unset)


def without_nulls(value: Any) -> Any:
    """A copy."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _text(value: Any) -> str:
    """As HOCON, in which a key with dots is a path. Text stays text, whatever it holds."""
    if isinstance(value, Mapping):
        paths = (".".join(map(_text, str(key).split("."))) for key in value)
        pairs = zip(paths, map(_text, value.values()), strict=True)
        return "{" + ", ".join(f"{path} = {item}" for path, item in pairs) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return json.dumps(value, default=str)


def _explained(error: Exception) -> str:
    cause = str(error).partition(" (line")[0]
    if cause.startswith("Cannot resolve"):
        return f"{cause}. Define that key, and check that references do not form a loop."
    return "a value joins text with a list or an object. Put a comma or a new line between them."


def _plain(value: Any, document: Document) -> Any:
    if isinstance(value, dict):
        # ConfigTree's own `items` would take each key for a path.
        return {document.restored_key(k): _plain(v, document) for k, v in dict.items(value)}
    if isinstance(value, list):
        return [_plain(item, document) for item in value]
    if value is None or isinstance(value, NoneValue):
        return None
    return document.restored_text(str(value))
