"""Reads a config as its feeds.

A config without `feeds` is one feed. Otherwise each entry under `feeds` is a feed, or a template
for one feed a folder, and the keys outside `feeds` are the entries' defaults.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from icefeed.config.claims import Claims
from icefeed.config.folders import PLACEHOLDER, FolderPattern, escape_glob, fill_placeholders
from icefeed.config.hocon import Config, Overrides, origin_of, read_hocon
from icefeed.config.load import FORMATS_WITH_SCHEMA, LoadOptions, build_settings, without_variables
from icefeed.config.mistakes import Mistakes, config_error, nested
from icefeed.config.raw import RawKeys, ensure_section, get_choice
from icefeed.config.scanner import KeyPath
from icefeed.config.settings import Settings
from icefeed.config.source_keys import may_announce
from icefeed.errors import Problem

_PROCESS_SECTIONS = ("spark", "metrics")
"""The sections that set up the process, which no single feed may change."""


@dataclass(frozen=True)
class FeedEntry:
    """One entry under `feeds`. With a `pattern`, it is a template for one feed a folder."""

    key: str
    """Its name under `feeds`."""
    raw: RawKeys
    """Its own keys, merged over the defaults."""
    unset_variables: Mapping[KeyPath, str]
    options: LoadOptions
    pattern: FolderPattern | None = None
    overrides: Mapping[str, RawKeys] = field(default_factory=dict)
    """Further keys for some of its folders, by the name of the folder or its table."""

    def for_folder(self, url: str, names: dict[str, str]) -> Settings:
        """Returns the settings of one folder's feed. Raises ConfigError.

        `names` are what the folder's path gives for the pattern's placeholders.
        """
        overrides = [self.overrides[key] for key in self.matching_overrides(names)]
        try:
            return self.settings(escape_glob(url) + "/", names, overrides)
        except Mistakes as mistakes:
            raise config_error(f"The feed of {url}", mistakes.problems) from None

    def matching_overrides(self, names: dict[str, str]) -> list[str]:
        """Returns the keys under `overrides` that apply to the folder with these names.

        A key may be the last of the names, the table's name, or `schema.table`, in any case.
        """
        destination = fill_placeholders(ensure_section(self.raw, "destination"), names)
        table = str(destination.get("table"))
        schema = destination.get("schema") or "default"
        last_name = list(names.values())[-1]
        matching = {name.lower() for name in (last_name, table, f"{schema}.{table}")}
        return [key for key in self.overrides if key.lower() in matching]

    def settings(
        self,
        folder: str | None = None,
        names: dict[str, str] | None = None,
        overrides: Sequence[RawKeys] = (),
    ) -> Settings:
        """Returns the entry's settings, for a template those at `folder`. Raises Mistakes."""
        raw = fill_placeholders(_merged(self.raw, *overrides), names or {})
        source = ensure_section(raw, "source")
        file = ensure_section(source, "file")
        if folder:
            file["path"] = folder
        if isinstance(queue := source.get("queue"), dict):
            _narrow_queue_to_path(queue, file, replaces_include=bool(folder))
        is_schema_optional = bool(folder) or get_choice(file, "format") in FORMATS_WITH_SCHEMA
        settings = build_settings(
            raw, self.unset_variables, self.options, is_schema_optional=is_schema_optional
        )
        if settings.source.queue and not settings.source.queue.include:
            raise Mistakes.at(
                "source.file.path",
                "must be on the queue's cloud, so that its events find this feed. Or set "
                "source.queue.include, or source.queue = null to list the path.",
            )
        if root := settings.checkpoint_location:  # Each feed is a streaming query of its own.
            checkpoint = f"{root.rstrip('/')}/{re.sub(r'[^A-Za-z0-9_.{}-]', '_', settings.job)}"
            settings = settings.model_copy(update={"checkpoint_location": checkpoint})
        return settings


@dataclass(frozen=True)
class FeedsConfig:
    """All the feeds of a config, as far as they are known before any folder is listed."""

    fixed: dict[str, Settings]
    """The feeds without `for_each_folder`, by key under `feeds`; a single feed, by job name."""
    templates: list[tuple[FeedEntry, list[Settings]]] = field(default_factory=list)
    """The entries with `for_each_folder`, each with sample settings that keep the placeholders.

    The first sample has no overrides. Each further one has one of them.
    """
    is_single: bool = False
    """Whether the config has no `feeds`."""

    @property
    def all_settings(self) -> list[Settings]:
        """The settings of the fixed feeds, and then the samples of the templates."""
        samples = [sample for _, samples in self.templates for sample in samples]
        return [*self.fixed.values(), *samples]


def load_feeds(
    config: Config, overrides: Overrides = (), options: LoadOptions | None = None
) -> FeedsConfig:
    """Reads and validates a config. Raises ConfigError, with all its mistakes."""
    tree = read_hocon(config, overrides)
    options = options or LoadOptions()
    raw = without_variables(tree)
    entries = raw.pop("feeds", None)
    try:
        if entries is None:
            settings = build_settings(raw, tree.unset_variables, options)
            return FeedsConfig({settings.job: settings}, is_single=True)
        return _load_entries(entries, raw, tree.unset_variables, options)
    except Mistakes as mistakes:
        raise config_error(origin_of(config), mistakes.problems) from None


def _load_entries(
    entries: Any, defaults: RawKeys, unset_variables: Mapping[KeyPath, str], options: LoadOptions
) -> FeedsConfig:
    if not _holds_only_objects(entries) or not any(entries.values()):
        raise Mistakes.at(
            "feeds", "must name each feed: feeds { orders { source.file.path = ... } }."
        )
    feeds = FeedsConfig({})
    claims = Claims()
    entries_by_problem: dict[Problem, list[str]] = defaultdict(list)
    for key, entry_keys in entries.items():
        if entry_keys is None:
            continue
        unset = _unset_variables_for_entry(key, entry_keys, unset_variables)
        try:
            entry = _parse_entry(key, entry_keys, defaults, unset, options)
            if entry.pattern:
                feeds.templates.append((entry, list(_sample_settings(entry, entry.pattern))))
                continue
            feeds.fixed[key] = entry.settings()
            if clash := claims.take(feeds.fixed[key], f"feeds.{key}"):
                raise Mistakes([clash])
        except Mistakes as mistakes:
            for problem in mistakes.problems:
                entries_by_problem[problem].append(key)
    if entries_by_problem:
        raise Mistakes(list(_where_written(entries_by_problem, entries, defaults)))
    return feeds


def _unset_variables_for_entry(
    key: str, entry_keys: RawKeys, unset_variables: Mapping[KeyPath, str]
) -> dict[KeyPath, str]:
    """Returns the unset variables in an entry's own keys, and in the defaults that it keeps."""
    in_entry = {
        path[2:]: variable
        for path, variable in unset_variables.items()
        if path[:2] == ("feeds", key)
    }
    in_defaults = {
        path: variable
        for path, variable in unset_variables.items()
        if path[0] != "feeds" and not _has_key(entry_keys, path)
    }
    return in_entry | in_defaults


def _parse_entry(
    key: str,
    entry_keys: RawKeys,
    defaults: RawKeys,
    unset_variables: Mapping[KeyPath, str],
    options: LoadOptions,
) -> FeedEntry:
    """Takes out `for_each_folder` and `overrides`, and merges the rest over the defaults."""
    entry_keys = dict(entry_keys)
    pattern_text = entry_keys.pop("for_each_folder", None)
    overrides = entry_keys.pop("overrides", None) or {}
    if not _holds_only_objects(overrides) or (overrides and pattern_text is None):
        raise Mistakes.at(
            "overrides", "goes with for_each_folder, and has an object for each table."
        )
    overrides = {table: keys for table, keys in overrides.items() if keys}
    for section in _PROCESS_SECTIONS:
        if any(section in keys for keys in (entry_keys, *overrides.values())):
            raise Mistakes.at(section, "is for all feeds alike. Move it out of `feeds`.")
    pattern = None
    if pattern_text is not None:
        if _has_key(entry_keys, ("source", "file", "path")):
            raise Mistakes.at("source.file.path", "is what for_each_folder sets. Remove it.")
        try:
            pattern = FolderPattern(pattern_text, options.folder)
        except ValueError as error:
            raise Mistakes.at("for_each_folder", str(error)) from error
    raw = _merged(defaults, entry_keys)
    return FeedEntry(key, raw, unset_variables, options, pattern, overrides)


def _sample_settings(entry: FeedEntry, pattern: FolderPattern) -> Iterator[Settings]:
    """Yields a template's settings for no folder in particular: plain, then with each override."""
    plain = entry.settings(pattern.root)
    _check_placeholders(plain, pattern)
    yield plain
    for table, keys in entry.overrides.items():
        try:
            yield entry.settings(pattern.root, overrides=[keys])
        except Mistakes as mistakes:
            problems = [
                Problem(f"overrides.{table}.{problem.key}", problem.message)
                for problem in mistakes.problems
            ]
            raise Mistakes(problems) from None


def _check_placeholders(sample: Settings, pattern: FolderPattern) -> None:
    """Raises Mistakes for an unknown placeholder, or if all folders would share a name or place."""
    texts = {
        "name": sample.name,
        "destination.schema": sample.destination.namespace,
        "destination.table": sample.destination.table,
        "destination.location": sample.destination.location,
        "source.after_load.to": sample.source.after_load.to,
    }
    for key, text in texts.items():
        if not text:
            continue
        placeholders = PLACEHOLDER.findall(text)
        for name in placeholders:
            if name not in pattern.names:
                raise Mistakes.at(key, f"for_each_folder has no {{{name}}}. Use one of its names.")
        if not placeholders and key in ("name", "destination.location", "source.after_load.to"):
            raise Mistakes.at(key, "would be the same for every folder. Put {...} in it.")
    if not PLACEHOLDER.search(sample.job):
        example = f'"{{{pattern.names[-1]}}}"'
        raise Mistakes.at(
            "destination.table", f"is the same for every folder. Set it to {example}."
        )


def _narrow_queue_to_path(queue: RawKeys, file: RawKeys, *, replaces_include: bool) -> None:
    """Makes a feed's path say which of the queue's events it takes, and what its backfill lists."""
    if file.get("header") is not None:  # With a queue, only the queue's own key counts.
        queue.setdefault("header", file["header"])
    path = file.get("path")
    if not (isinstance(path, str) and may_announce(queue, path)):
        return
    if replaces_include or not queue.get("include"):
        queue["include"] = [path]
    if isinstance(backfill := queue.get("backfill"), dict):
        backfill_folder = str(backfill.get("path") or path).rstrip("/") + "/"
        # Without the schemes, of which a cloud has several.
        if f"{path}/".partition("://")[2].startswith(backfill_folder.partition("://")[2]):
            backfill["path"] = path


def _where_written(
    entries_by_problem: Mapping[Problem, list[str]], entries: RawKeys, defaults: RawKeys
) -> Iterator[Problem]:
    """Yields a mistake in a default once, and any other under each entry that has it."""
    for problem, keys in entries_by_problem.items():
        # A key such as `source.schema[id].type` is looked up as `source.schema`.
        path = tuple(problem.key.partition("[")[0].split("."))
        if _has_key(defaults, path) and not any(_has_key(entries[key], path) for key in keys):
            yield problem
        else:
            yield from (nested(problem, f"feeds.{key}") for key in keys)


def _merged(base: Any, *layers: Any) -> Any:
    """Merges as HOCON does: objects key by key, while any other value replaces the earlier one."""
    for layer in layers:
        if isinstance(base, dict) and isinstance(layer, dict):
            base = base | {key: _merged(base.get(key), value) for key, value in layer.items()}
        else:
            base = layer
    return base


def _has_key(raw: Any, path: KeyPath) -> bool:
    for key in path:
        if not (isinstance(raw, dict) and key in raw):
            return False
        raw = raw[key]
    return True


def _holds_only_objects(value: Any) -> bool:
    """Whether this is an object whose values are all objects or null."""
    return isinstance(value, dict) and all(isinstance(item, dict | None) for item in value.values())
