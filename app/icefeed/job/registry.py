"""The feeds of a config: those that it names, and one for each folder that it means."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from icefeed.commands.survey import Survey
from icefeed.config.claims import Claims
from icefeed.config.feeds import FeedsConfig
from icefeed.config.schemes import cloud_of
from icefeed.config.settings import Settings
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.engines.catalogs import choose_catalog, own_places, table_places
from icefeed.engines.resources import Resources
from icefeed.errors import ConfigError, IcefeedError
from icefeed.feed.after_load.landed import OtherFeeds, needs_of_feed
from icefeed.feed.engine import Engine
from icefeed.job.aliases import Location
from icefeed.job.emptied import recorded_folders, table_properties
from icefeed.job.overlaps import SourceOverlaps
from icefeed.job.templates import FeedTemplate
from icefeed.job.wiring import Wiring
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile, escape_surrogates
from icefeed.storage.store import Store

MOST_TABLES = 1000
_MOST_NAMED = 20


def exactly(name: str) -> str:
    """Returns the word that chooses this feed, and none whose key or table has the same name."""
    return f"\0{name}"


@dataclass(frozen=True)
class FeedSpec:
    """A feed's name and settings. With an `error`, a folder or an entry that cannot have a feed."""

    name: str
    key: str
    """The key of its entry under `feeds`."""
    settings: Settings
    error: IcefeedError | None = None
    folder: str | None = None
    """The folder for which `for_each_folder` has made it."""

    def is_chosen(self, words: Sequence[str]) -> bool:
        """Whether one of the words of `--feed` names it. Without words, every feed is chosen."""
        if not words or exactly(self.name) in words:
            return True
        names = (self.name, self.key, self.settings.destination.table)
        return any(word == name or fnmatchcase(name, word) for word in words for name in names)


def check_chosen(specs: Sequence[FeedSpec], config: FeedsConfig, words: Sequence[str]) -> None:
    """Raises ConfigError if a word of `--feed` names neither a feed nor a template."""
    template_keys = [entry.key for entry, _ in config.templates]
    for word in words:
        if word in template_keys or any(spec.is_chosen([word]) for spec in specs):
            continue
        known = [*template_keys, *(spec.name for spec in specs)]
        if len(known) > _MOST_NAMED:
            known[_MOST_NAMED:] = ["…"]
        raise ConfigError(f"There is no feed {word!r}. There are: {', '.join(known)}.")


class FeedRegistry:
    """Decides which feeds a config has, and refuses folders whose tables would collide.

    A feed that it has taken stays. A folder that it has refused is considered again at each `look`.
    Only one thread may call `begin`, `look` and `consider`; any may call the rest.

    Without `finds_emptied`, it leaves out the folders that only the catalog knows. That will do
    only where nothing is written, since another folder may then be given such a folder's table.
    """

    def __init__(
        self, config: FeedsConfig, spark: Any, resources: Resources, finds_emptied: bool = True
    ) -> None:
        self.places = Places()
        self.templates = [
            FeedTemplate(entry, samples, self.places) for entry, samples in config.templates
        ]
        self.overlaps = SourceOverlaps(config, self.templates)
        self.feeds: list[FeedSpec] = []
        """In the order in which they were taken."""
        self._config = config
        self._spark = spark
        self._finds_emptied = finds_emptied
        self.resources = resources
        self._claims = Claims()
        self._refusals: dict[FeedTemplate, dict[str, FeedSpec]] = {t: {} for t in self.templates}
        """By folder. A refusal of a whole entry is under its template's root."""
        self._owns_its_table = cache(self._ask_whether_owner)

    @property
    def refusals(self) -> list[FeedSpec]:
        return [spec for by_folder in self._refusals.values() for spec in by_folder.values()]

    def is_refused(self, template: FeedTemplate, folder: str) -> bool:
        return folder in self._refusals[template]

    def wiring(self, settings: Settings, retry: Retry, waits_for_lease: bool = True) -> Wiring:
        """Returns a feed's wiring, with the places and resources of the whole config."""
        return Wiring(
            settings,
            self._spark,
            retry,
            waits_for_lease=waits_for_lease,
            places=self.places,
            resources=self.resources,
        )

    def begin(self) -> None:
        """Takes the feeds that the config names, and those of its present and emptied folders."""
        if not self._config.is_single:
            for settings in self._config.all_settings:
                self._note_places(settings)
        for key, settings in self._config.fixed.items():
            self._take(FeedSpec(settings.job, key, settings), owner=f"feeds.{key}")
        for template in self.templates:
            self.look(template)
            template.warn_of_unused_overrides()

    def look(self, template: FeedTemplate) -> None:
        """Lists a template's folders, and takes or refuses each that has no feed yet."""
        try:
            store = self._lone_wiring(template.settings).store(template.root)
            folders = template.list_folders(store)
            if self._finds_emptied and cloud_of(template.root) and not template.is_listed:
                folders = sorted({*folders, *recorded_folders(template, self._lone_wiring)})
            self._refusals[template] = {}
            self._take_or_refuse(template, folders)
            template.is_listed = True
        except IcefeedError as error:
            self._refuse(template, template.root, error)

    def consider(self, template: FeedTemplate, folder: str) -> None:
        """Takes or refuses the folder of a file that a queue has announced."""
        try:
            self._take_or_refuse(template, [folder])
        except IcefeedError as error:
            self._refuse(template, folder, error)

    def needed_by_others(self, settings: Settings, files: Sequence[SourceFile]) -> OtherFeeds:
        """Returns where the other feeds stand with the files that one feed is about to clear.

        It asks the other feeds' ledgers, since those feeds may be down or in another process.
        """
        others = OtherFeeds()
        readers_by_job: dict[str, Settings] = {}
        files_by_job: dict[str, list[tuple[SourceFile, SourceFile]]] = defaultdict(list)
        for file, reader, listed in self._other_readers(settings, files):
            # Where one feed would keep a copy, the file is left for that feed to move.
            if reader is None or (_moves_files(reader) and not _moves_files(settings)):
                others.needed.add(file)
            if reader:
                readers_by_job.setdefault(reader.job, reader)
                files_by_job[reader.job].append((file, listed))
        for job, reader in readers_by_job.items():
            wiring = self.wiring(reader, Retry(0), waits_for_lease=False)
            asked = [listed for _, listed in files_by_job[job]]
            answer = wiring.ask(partial(_needed_by_feed, wiring, asked))
            for file, listed in files_by_job[job]:
                others.add(file, listed in answer.needed, answer.loads.get(listed, ()))
        return others

    def _other_readers(
        self, settings: Settings, files: Sequence[SourceFile]
    ) -> Iterator[tuple[SourceFile, Settings | None, SourceFile]]:
        """Yields each file with each other feed that takes it, and under a URL of that one's store.

        The feed is None if the file is in a folder that has no feed yet.
        """

        def open_store(location: Location) -> Store:
            return self._lone_wiring(location.settings).store(location.url)

        source = Location(Selection.of(settings).root, settings)
        store = open_store(source)
        for file in files:
            readers = self.overlaps.other_readers(file.url, settings.job, store)
            if readers is None:
                yield file, None, file
            for reader in readers or ():
                yield file, reader, file
        yield from self.overlaps.readers_by_alias(source, files, open_store)

    def _take_or_refuse(self, template: FeedTemplate, folders: Sequence[str]) -> None:
        new = self._settings_of_new(template, folders)
        rivals = _rivals_among(new)
        # A folder that has loaded its table keeps it, whatever others have come since.
        is_over_limit = len(template.taken) + len(new) > MOST_TABLES and not template.is_listed
        contested = new.keys() if is_over_limit else rivals.keys()
        owners = {folder for folder in contested if self._owns_its_table(template, folder)}

        def precedence(folder: str) -> tuple[bool, int]:
            """Owners come first, and `orders` before an `orders_files` that its ledger blocks."""
            return folder not in owners, len(new[folder].destination.table)

        for folder in sorted(new, key=precedence):
            settings = new[folder]
            twins = sorted(other for other in rivals[folder] if new[other].job == settings.job)
            if clash := self._claims.clash(settings, folder):
                self._refuse(template, folder, _collision(folder, clash[0], settings), settings)
            elif twins and folder not in owners:
                self._refuse(template, folder, _collision(folder, twins[0], settings), settings)
            elif len(template.taken) >= MOST_TABLES:
                self._refuse(template, template.root, _too_many(folder))
            else:
                self._note_places(settings)
                spec = FeedSpec(settings.job, template.entry.key, settings, folder=folder)
                self._take(spec, owner=folder)
                template.taken.add(folder)

    def _settings_of_new(
        self, template: FeedTemplate, folders: Sequence[str]
    ) -> dict[str, Settings]:
        """Returns the settings of each folder without a feed. Refuses those that can have none."""
        folders = [folder for folder in folders if folder not in template.taken]
        # More than can be taken, since those that already own a table may be anywhere among them.
        most = 0 if len(template.taken) >= MOST_TABLES else 2 * MOST_TABLES
        if len(folders) > most:
            self._refuse(template, template.root, _too_many(folders[most]))
        new = {}
        for folder in folders[:most]:
            try:
                new[folder] = template.settings_for(folder)
            except ConfigError as error:
                self._refuse(template, folder, error)
        return new

    def _take(self, spec: FeedSpec, owner: str) -> None:
        """Adds a feed. `owner` is how the messages of later collisions name it."""
        self._claims.take(spec.settings, owner)
        selection = Selection.of(spec.settings, self.places)
        selection.share_archive(spec.settings.job)
        delays = self.overlaps.delays_of_others(spec.key, spec.settings, selection)
        spec = replace(spec, settings=spec.settings.cleared_by_others(delays))
        self.overlaps.add(spec.settings, selection)
        self.feeds.append(spec)

    def _refuse(
        self,
        template: FeedTemplate,
        folder: str,
        error: IcefeedError,
        settings: Settings | None = None,
    ) -> None:
        key = template.entry.key
        name = settings.job if settings else key
        if folder != template.root:  # The plain name may be another folder's.
            name += "~" + hashlib.sha256(escape_surrogates(folder).encode()).hexdigest()[:6]
        self._refusals[template][folder] = FeedSpec(name, key, settings or template.settings, error)

    def _note_places(self, settings: Settings) -> None:
        """Notes where a feed reads and will write, as far as its config tells."""
        Selection.of(settings, self.places)
        with suppress(ConfigError):  # The feed itself fails with it, and writes nothing.
            conf = self._lone_wiring(settings).conf
            choice = choose_catalog(settings, conf)
            self.places.add_written(
                *own_places(settings, choice, conf), *table_places(settings, choice, conf)
            )

    def _ask_whether_owner(self, template: FeedTemplate, folder: str) -> bool:
        """Asks the catalog whether this folder's feed has created the table that it would load."""
        wiring = self._lone_wiring(template.settings_for(folder))
        return template.has_loaded(folder, table_properties(wiring))

    def _lone_wiring(self, settings: Settings) -> Wiring:
        """Returns a wiring that tries only once, and adds nothing to the config's places."""
        return Wiring(settings, self._spark, Retry(0), resources=self.resources)


def _rivals_among(new: dict[str, Settings]) -> dict[str, set[str]]:
    """Returns, for each new folder that collides with others of them, those others."""
    claims = Claims()
    rivals: dict[str, set[str]] = defaultdict(set)
    for folder, settings in new.items():
        if clash := claims.clash(settings, folder):
            rivals[folder].add(clash[0])
            rivals[clash[0]].add(folder)
        else:
            claims.take(settings, folder)
    return rivals


def _moves_files(settings: Settings) -> bool:
    return settings.source.after_load.action == "move"


def _needed_by_feed(wiring: Wiring, files: list[SourceFile], engine: Engine | None) -> OtherFeeds:
    survey = Survey(wiring.settings, wiring.source(engine), engine, wiring.retry)
    records = survey.stored
    if records is None or survey.rollbacks:
        return OtherFeeds(needed=set(files))
    return needs_of_feed(survey.settings, survey.source, records.tables, records.ledger, files)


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
