"""The feeds of a config: those that it names, and one for each folder that it means."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Protocol

from icefeed.config.claims import Claims
from icefeed.config.feeds import FeedEntry, FeedsConfig
from icefeed.config.folders import FolderPattern
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder, is_in
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.errors import ConfigError, IcefeedError
from icefeed.logs import log
from icefeed.storage.files import canonical, is_local, resolved, storable
from icefeed.storage.links import Links, folders_above

MOST_TABLES = 1000
# Looking for links in the sources takes at most this share of the time.
_SHARE_FOR_LINKS = 0.1
_FOLDER_KEY = "icefeed.folder."


def exactly(name: str) -> str:
    """The word that picks this feed, and none whose key or table has the same name."""
    return f"\0{name}"


class Surroundings(Protocol):
    """What a roster needs of clouds and catalogs."""

    def folders(self, settings: Settings, url: str) -> list[str]: ...

    def properties(self, settings: Settings) -> dict[str, str]:
        """Of the destination, if it exists."""

    def note_places(self, settings: Settings, places: Places) -> None:
        """Where the feed reads and will write, as far as the config tells."""


@dataclass(frozen=True)
class FeedSpec:
    """A feed; or, with an `error`, a folder or an entry that cannot have one."""

    name: str
    key: str
    """Under `feeds`."""
    settings: Settings
    error: IcefeedError | None = None

    def is_among(self, words: Sequence[str]) -> bool:
        """All are, if there are no words."""
        names = (self.name, self.key, self.settings.destination.table)
        is_matched = any(word == n or fnmatchcase(n, word) for word in words for n in names)
        return not words or is_matched or exactly(self.name) in words


@dataclass(frozen=True)
class _Clearing:
    """A folder from which an entry under `feeds` moves, deletes or tags files."""

    key: str
    root: str
    after_seconds: float


class Template:
    """An entry with `for_each_folder`, and what it has found."""

    def __init__(self, entry: FeedEntry, settings: Settings, places: Places) -> None:
        assert entry.pattern
        self.entry = entry
        self.pattern: FolderPattern = entry.pattern
        self.settings = settings
        self.top = Folder(entry.pattern.root, settings.source.file.exclude, places)
        self.root = self.top.root.rstrip("/")
        self.is_listed = False
        self.taken: set[str] = set()
        self.refused: dict[str, FeedSpec] = {}
        """By folder; under the root, what concerns the whole entry."""

    def names_in(self, url: str) -> dict[str, str] | None:
        return self.pattern.names_in(url[len(self.root) + 1 :].split("/"))

    def folder_of(self, url: str) -> str | None:
        """Of a data file."""
        if not is_in(url, self.root) or self.top.skip_reason(url):
            return None
        below = url[len(self.root) + 1 :].split("/")[:-1][: len(self.pattern.steps)]
        return "/".join([self.root, *below]) if self.pattern.names_in(below) else None

    def refuse(self, folder: str, error: IcefeedError, settings: Settings | None = None) -> None:
        name = settings.job if settings else self.entry.key
        if folder != self.root:  # The plain name may be another folder's.
            name += "~" + hashlib.sha256(storable(folder).encode()).hexdigest()[:6]
        self.refused[folder] = FeedSpec(name, self.entry.key, settings or self.settings, error)


class _LocalSources:
    """The local folders of all feeds, by the real places that they and their links lead to."""

    def __init__(self, feeds: Sequence[tuple[Settings, Folder]], tops: Sequence[Folder]) -> None:
        began = time.monotonic()
        self.tops = {top: top.links() for top in tops}
        self._by_target: dict[str, list[tuple[Settings, Folder, Links]]] = {}
        for settings, folder in feeds:
            links = folder.links()
            for target in links.targets:
                self._by_target.setdefault(target, []).append((settings, folder, links))
        self.stale_at = began + (time.monotonic() - began) / _SHARE_FOR_LINKS

    def readers_of(self, real_url: str) -> list[Settings]:
        near = (one for above in folders_above(real_url) for one in self._by_target.get(above, ()))
        found = {s.job: s for s, folder, links in near if folder.urls_of(real_url, links)}
        return list(found.values())


class FeedRegistry:
    """A feed that it has taken stays. What it has refused, it considers again at each look."""

    def __init__(
        self,
        config: FeedsConfig,
        surroundings: Surroundings,
        on_new: Callable[[FeedSpec], None] = lambda _member: None,
    ) -> None:
        self.config = config
        self.places = Places()
        self.templates = [Template(entry, all_[0], self.places) for entry, all_ in config.templates]
        self._surroundings = surroundings
        self._on_new = on_new
        self._feeds: list[FeedSpec] = []
        self._by_root: dict[str, list[tuple[Settings, Selection]]] = {}
        self._local: list[tuple[Settings, Folder]] = []
        self._local_sources: _LocalSources | None = None
        self._claims = Claims()
        self._lock = threading.Lock()
        self._is_owner = cache(self._ask_whether_owner)
        self._candidates: dict[tuple[str, str], Settings] = {}

    @property
    def members(self) -> list[FeedSpec]:
        return [*self._feeds, *self.refusals]

    @property
    def refusals(self) -> list[FeedSpec]:
        with self._lock:
            return [member for one in self.templates for member in one.refused.values()]

    def begin(self) -> None:
        for settings in () if self.config.is_single else self.config.all_settings:
            self._surroundings.note_places(settings, self.places)
        for key, settings in self.config.fixed.items():
            self._take(FeedSpec(settings.job, key, settings), f"feeds.{key}")
        for template in self.templates:
            self.look(template)
            self._check_overrides(template)

    def look(self, template: Template) -> None:
        try:
            folders = list(self._walk(template, template.root, 0))
            with self._lock:
                template.refused = {}
                self._consider(template, folders)
                template.is_listed = True
        except IcefeedError as error:
            with self._lock:
                template.refuse(template.root, error)

    def lacks_feed(self, url: str, templates: Sequence[Template]) -> bool:
        """Takes the folder of an announced file. Says if it has been refused."""
        lacks = False
        for template in templates:
            if (folder := template.folder_of(url)) and folder not in template.taken:
                with self._lock:
                    # Before a listing, it cannot be known whether another folder has its table.
                    if template.is_listed and folder not in template.refused:
                        self._consider(template, [folder])
                    lacks |= folder not in template.taken
        return lacks

    def readers_of(self, url: str, but: str) -> list[Settings] | None:
        """The other feeds that take this file, by any link. None while one may be missing."""
        if self.config.is_single:
            return []
        local = self._look_for_links() if is_local(url) else None
        real = resolved(url)
        for template in self.templates:
            links = local.tops.get(template.top) if local else None
            folders = map(template.folder_of, links.urls_of(real) if links else [url])
            if any(folder and folder not in template.taken for folder in folders):
                return None
        near = (one for root in folders_above(url) for one in self._by_root.get(root, ()))
        if local:
            readers = local.readers_of(real)
        else:
            readers = [settings for settings, takes in near if not takes.skip_reason(url)]
        return [settings for settings in readers if settings.job != but]

    def warn_of_archives_in_sources(self) -> None:
        """Says which feeds pass over another feed's `to`, although their config takes it."""
        by_root: dict[str, dict[str, Folder]] = {}
        for settings, selection in (one for some in self._by_root.values() for one in some):
            for folder in selection.folders:
                by_root.setdefault(resolved(folder.root).rstrip("/"), {})[settings.job] = folder
        for template in self.templates:
            by_root.setdefault(resolved(template.root), {})[template.entry.key] = template.top
        archives = {
            canonical(to).rstrip("/"): member.name
            for member in self._feeds
            if (to := member.settings.source.after_load.to)
        }
        for archive, owner in archives.items():
            for root in [*folders_above(resolved(archive))][:-1]:
                for name, folder in by_root.get(root, {}).items():
                    if folder.takes_in(archive):
                        log.warning(
                            "The feed %s loads nothing from %s, since %s moves its files there. "
                            "Name that folder in source.file.exclude; to load it, give it a feed "
                            "of its own.",
                            *(name, archive, owner),
                        )

    def _look_for_links(self) -> _LocalSources:
        with self._lock:
            if not self._local_sources or self._local_sources.stale_at < time.monotonic():
                tops = [one.top for one in self.templates if is_local(one.root)]
                self._local_sources = _LocalSources(self._local, tops)
            return self._local_sources

    def _walk(self, template: Template, url: str, depth: int) -> Iterator[str]:
        steps = template.pattern.steps
        for name in sorted(self._surroundings.folders(template.settings, url)):
            if steps[depth].fullmatch(name) and template.top.enters(below := f"{url}/{name}"):
                is_last = depth + 1 == len(steps)
                yield from [below] if is_last else self._walk(template, below, depth + 1)

    def _consider(self, template: Template, folders: Sequence[str]) -> None:
        folders = [folder for folder in folders if folder not in template.taken]
        most = 0 if len(template.taken) >= MOST_TABLES else 2 * MOST_TABLES
        if folders[most:]:
            template.refuse(template.root, _too_many(folders[most]))
        new = {f: settings for f in folders[:most] if (settings := self._of(template, f))}
        trial, rivals = Claims(), dict[str, set[str]]()
        for folder, settings in new.items():
            if clash := trial.clash(settings, folder):
                rivals.setdefault(folder, set()).add(clash[0])
                rivals.setdefault(clash[0], set()).add(folder)
            else:
                trial.take(settings, folder)
        is_over = len(template.taken) + len(new) > MOST_TABLES and not template.is_listed
        # A folder that has loaded its table keeps it, whatever others have come since.
        owners = {f for f in (new if is_over else rivals) if self._is_owner(template, f)}
        for folder in sorted(new, key=lambda f: (f not in owners, len(new[f].destination.table))):
            settings = new[folder]
            twins = sorted(f for f in rivals.get(folder, ()) if new[f].job == settings.job)
            if clash := self._claims.clash(settings, folder):
                template.refuse(folder, _collision(folder, clash[0], settings), settings)
            elif twins and folder not in owners:
                template.refuse(folder, _collision(folder, twins[0], settings), settings)
            elif len(template.taken) >= MOST_TABLES:
                template.refuse(template.root, _too_many(folder))
            else:
                self._surroundings.note_places(settings, self.places)
                self._take(FeedSpec(settings.job, template.entry.key, settings), folder)
                template.taken.add(folder)

    def _of(self, template: Template, folder: str) -> Settings | None:
        if (key := (template.entry.key, folder)) not in self._candidates:
            names = template.names_in(folder) or {}
            try:
                if not all(name.strip("_") for name in names.values()):
                    raise ConfigError(
                        f"{folder} has no Latin letter or digit to make a name of. Rename it, or "
                        "give it a feed of its own and name it in source.file.exclude."
                    )
                settings = template.entry.for_folder(folder, names)
            except ConfigError as error:
                template.refuse(folder, error)
                return None
            mark = {_FOLDER_KEY + settings.job: storable(folder)}
            to = settings.destination
            to = to.model_copy(update={"properties": to.properties | mark})
            self._candidates[key] = settings.model_copy(update={"destination": to})
        return self._candidates[key]

    def _ask_whether_owner(self, template: Template, folder: str) -> bool:
        settings = self._candidates[template.entry.key, folder]
        found = self._surroundings.properties(settings)
        return found.get(_FOLDER_KEY + settings.job) == storable(folder)

    def _take(self, member: FeedSpec, owner: str) -> None:
        self._claims.take(member.settings, owner)
        selection = Selection.of(member.settings, self.places)
        times = self._others_clear_after_seconds(member.key, selection)
        member = replace(member, settings=member.settings.cleared_by_others(times))
        self._feeds.append(member)
        for root in selection.roots:
            self._by_root.setdefault(root, []).append((member.settings, selection))
        if selection.listed and is_local(selection.root):
            self._local.append((member.settings, selection.listed))
            self._local_sources = None
        self._on_new(member)

    def _others_clear_after_seconds(self, key: str, selection: Selection) -> list[float]:
        """The `after` of each other entry that clears a folder which overlaps this source."""
        others = [clearing for clearing in self._clearing if clearing.key != key]
        if not others:
            return []
        roots = {resolved(root) for root in selection.roots}
        if selection.listed and is_local(selection.root):
            roots.update(selection.listed.links().targets)
        return [
            other.after_seconds
            for other in others
            if any(is_in(root, other.root) or is_in(other.root, root) for root in roots)
        ]

    @cached_property
    def _clearing(self) -> list[_Clearing]:
        entries = list(self.config.fixed.items())
        entries += [(entry.key, one) for entry, some in self.config.templates for one in some]
        return [
            _Clearing(key, resolved(root), settings.source.after_load.after_seconds)
            for key, settings in entries
            if settings.source.after_load.action != "keep"
            for root in Selection.of(settings).roots
        ]

    def _check_overrides(self, template: Template) -> None:
        """A mistyped one would leave its table with the wrong keys."""
        entry, all_names = template.entry, map(template.names_in, template.taken)
        used = {key for names in all_names if names for key in entry.overriding(names)}
        for key in sorted(entry.overrides.keys() - used) if template.taken else ():
            log.warning("feeds.%s.overrides.%s is for none of the folders so far.", entry.key, key)


def _collision(folder: str, other: str, settings: Settings) -> ConfigError:
    return ConfigError(
        f"{folder} would be the feed {settings.job}, whose name or tables collide with those of "
        f"{other}. Rename either, or name one in source.file.exclude. If only a ledger's name is "
        "in the way, set destination.state_schema."
    )


def _too_many(folder: str) -> ConfigError:
    return ConfigError(
        f"for_each_folder stops at {MOST_TABLES:,} tables, so folders such as {folder} do not "
        "load. Check its path, exclude some, or divide them among several entries."
    )
