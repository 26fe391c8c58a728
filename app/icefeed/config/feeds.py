"""A config as its feeds: itself, or those under `feeds`, for which the other keys are defaults."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from icefeed.config.claims import Claims
from icefeed.config.folders import PLACEHOLDER, FolderPattern, filled, literal
from icefeed.config.hocon import Config, Overrides, origin_of, read_hocon
from icefeed.config.load import (
    CARRY_SCHEMAS,
    LoadOptions,
    Mistakes,
    nested,
    report,
    settings_in,
    settings_of,
)
from icefeed.config.scanner import KeyPath
from icefeed.config.settings import Settings
from icefeed.config.source_keys import is_announced
from icefeed.errors import Problem

_OF_THE_PROCESS = ("spark", "metrics")
_Keys = dict[str, Any]


@dataclass(frozen=True)
class FeedEntry:
    """One of `feeds`. With a `pattern`, it stands for a feed for each folder."""

    key: str
    keys: _Keys
    unset: Mapping[KeyPath, str]
    reading: LoadOptions
    pattern: FolderPattern | None = None
    overrides: Mapping[str, _Keys] = field(default_factory=dict)

    def for_folder(self, url: str, names: dict[str, str]) -> Settings:
        """Raises ConfigError."""
        overrides = [self.overrides[key] for key in self.overriding(names)]
        try:
            return self.settings(literal(url) + "/", names, *overrides)
        except Mistakes as mistakes:
            raise report(f"The feed of {url}", mistakes.problems) from None

    def overriding(self, names: dict[str, str]) -> list[str]:
        """By the last of the names, by the table's, or by that with its schema's."""
        to = filled(_section(self.keys, "destination"), names)
        table = str(to.get("table"))
        known = ([*names.values()][-1], table, f"{to.get('schema') or 'default'}.{table}")
        return [key for key in self.overrides if key.lower() in map(str.lower, known)]

    def settings(
        self, path: str | None = None, names: dict[str, str] | None = None, *overrides: _Keys
    ) -> Settings:
        """Raises Mistakes."""
        keys = filled(_merged(self.keys, *overrides), names or {})
        source = _section(keys, "source")
        file, queue = _section(source, "file"), source.get("queue")
        if path:
            file["path"] = path
        if isinstance(queue, dict):
            _route(file, queue, is_a_folder=bool(path))
        infers = bool(path) or str(file.get("format")).lower() in CARRY_SCHEMAS
        settings = settings_of(keys, self.unset, self.reading, infers)
        if settings.source.queue and not settings.source.queue.include:
            raise Mistakes(
                [
                    Problem(
                        "source.file.path",
                        "must be on the queue's cloud, so that its events find "
                        "this feed. Or set source.queue.include, or source.queue = null to list "
                        "the path.",
                    )
                ]
            )
        if root := settings.checkpoint_location:  # Each feed is a query of its own.
            own = f"{root.rstrip('/')}/{re.sub(r'[^A-Za-z0-9_.{}-]', '_', settings.job)}"
            settings = settings.model_copy(update={"checkpoint_location": own})
        return settings


@dataclass(frozen=True)
class FeedsConfig:
    """What a config says, before any folder is looked at."""

    fixed: dict[str, Settings]
    """By their keys under `feeds`."""
    templates: list[tuple[FeedEntry, list[Settings]]] = field(default_factory=list)
    """Each with its settings for no folder in particular: as they are, and with each override."""
    is_single: bool = False
    """The config has no `feeds`."""

    @property
    def all_settings(self) -> list[Settings]:
        return [*self.fixed.values(), *(one for _, some in self.templates for one in some)]


def load_feeds(
    config: Config, overrides: Overrides = (), reading: LoadOptions | None = None
) -> FeedsConfig:
    """Raises ConfigError, with all the mistakes."""
    tree, reading = read_hocon(config, overrides), reading or LoadOptions()
    defaults = settings_in(tree)
    try:
        if (entries := defaults.pop("feeds", None)) is None:
            settings = settings_of(defaults, tree.unset_variables, reading)
            return FeedsConfig({settings.job: settings}, is_single=True)
        return _many(entries, defaults, tree.unset_variables, reading)
    except Mistakes as mistakes:
        raise report(origin_of(config), mistakes.problems) from None


def _many(
    entries: Any, defaults: _Keys, unset: Mapping[KeyPath, str], reading: LoadOptions
) -> FeedsConfig:
    if not _is_of_objects(entries) or not any(entries.values()):
        raise Mistakes(
            [Problem("feeds", "must name each feed: feeds { orders { source.file.path = ... } }.")]
        )
    feeds, claims = FeedsConfig({}), Claims()
    entries = {key: own for key, own in entries.items() if own is not None}
    problems: dict[Problem, list[str]] = defaultdict(list)
    for key, own in entries.items():
        lacking = {p[2:]: v for p, v in unset.items() if p[:2] == ("feeds", key)}
        lacking |= {p: v for p, v in unset.items() if p[0] != "feeds" and not _has(own, p)}
        try:
            entry = _entry(key, own, defaults, lacking, reading)
            if entry.pattern:
                feeds.templates.append((entry, list(_samples(entry, entry.pattern))))
                continue
            feeds.fixed[key] = settings = entry.settings()
            if clash := claims.take(settings, f"feeds.{key}"):
                raise Mistakes([clash])
        except Mistakes as mistakes:
            for problem in mistakes.problems:
                problems[problem].append(key)
    if problems:
        raise Mistakes(
            [line for one in problems.items() for line in _placed(*one, entries, defaults)]
        )
    return feeds


def _entry(
    key: str, own: _Keys, defaults: _Keys, unset: Mapping[KeyPath, str], reading: LoadOptions
) -> FeedEntry:
    own = dict(own)
    text, overrides = own.pop("for_each_folder", None), own.pop("overrides", None) or {}
    if not _is_of_objects(overrides) or (overrides and text is None):
        raise Mistakes(
            [Problem("overrides", "goes with for_each_folder, and has an object for each table.")]
        )
    overrides = {table: keys for table, keys in overrides.items() if keys}
    for shared in (k for k in _OF_THE_PROCESS for keys in (own, *overrides.values()) if k in keys):
        raise Mistakes([Problem(f"{shared}", "is for all feeds alike. Move it out of `feeds`.")])
    if text is not None and _has(own, ("source", "file", "path")):
        raise Mistakes([Problem("source.file.path", "is what for_each_folder sets. Remove it.")])
    try:
        pattern = None if text is None else FolderPattern(text, reading.folder)
    except ValueError as error:
        raise Mistakes([Problem("for_each_folder", str(error))]) from error
    return FeedEntry(key, _merged(defaults, own), unset, reading, pattern, overrides)


def _samples(entry: FeedEntry, pattern: FolderPattern) -> Iterator[Settings]:
    yield (plain := entry.settings(pattern.root))
    to = plain.destination
    named = {"name": plain.name, "destination.schema": to.namespace, "destination.table": to.table}
    places = {
        "destination.location": to.location,
        "source.after_load.to": plain.source.after_load.to,
    }
    for key, text in (named | places).items():
        for name in {*PLACEHOLDER.findall(text or "")}.difference(pattern.names):
            raise Mistakes(
                [Problem(key, f"for_each_folder has no {{{name}}}. Use one of its names.")]
            )
        if key in ("name", *places) and text and not PLACEHOLDER.search(text):
            raise Mistakes([Problem(key, "would be the same for every folder. Put {...} in it.")])
    if not PLACEHOLDER.search(plain.job):
        example = f'"{{{pattern.names[-1]}}}"'
        raise Mistakes(
            [Problem("destination.table", f"is the same for every folder. Set it to {example}.")]
        )
    for table, keys in entry.overrides.items():
        try:
            yield entry.settings(pattern.root, {}, keys)
        except Mistakes as mistakes:
            raise Mistakes(
                [Problem(f"overrides.{table}.{one.key}", one.message) for one in mistakes.problems]
            ) from None


def _route(file: _Keys, queue: _Keys, is_a_folder: bool) -> None:
    """A feed's path says which events it takes, and what its backfill lists."""
    path = file.get("path")
    if file.get("header") is not None:
        queue.setdefault("header", file["header"])
    if not (isinstance(path, str) and is_announced(path, queue)):
        return
    if is_a_folder or not queue.get("include"):
        queue["include"] = [path]
    if isinstance(backfill := queue.get("backfill"), dict):
        wider = str(backfill.get("path") or path).rstrip("/") + "/"
        if f"{path}/".partition("://")[2].startswith(wider.partition("://")[2]):
            backfill["path"] = path


def _placed(problem: Problem, keys: list[str], entries: _Keys, defaults: _Keys) -> list[Problem]:
    """A mistake in a default is told once, where it stands."""
    path = tuple(re.split(r"[:\[ ]", problem.key)[0].split("."))
    is_inherited = _has(defaults, path) and not any(_has(entries[key], path) for key in keys)
    return [problem] if is_inherited else [nested(problem, f"feeds.{key}") for key in keys]


def _merged(base: Any, *later: Any) -> Any:
    """As HOCON merges: objects key by key, and all else is replaced."""
    for over in later:
        if isinstance(base, dict) and isinstance(over, dict):
            over = base | {key: _merged(base.get(key), value) for key, value in over.items()}
        base = over
    return base


def _has(keys: Any, path: KeyPath) -> bool:
    return not path or (
        isinstance(keys, dict) and path[0] in keys and _has(keys[path[0]], path[1:])
    )


def _is_of_objects(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(v, dict | None) for v in value.values())


def _section(parent: _Keys, key: str) -> _Keys:
    section = parent.setdefault(key, {})
    return section if isinstance(section, dict) else {}
