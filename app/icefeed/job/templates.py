"""An entry with `for_each_folder`: which folders it means, and the settings of each one's feed."""

from collections.abc import Iterator, Sequence

from icefeed.config.feeds import FeedEntry
from icefeed.config.folders import FolderPattern
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder, is_in
from icefeed.discovery.paths.places import Places
from icefeed.errors import ConfigError
from icefeed.logs import log
from icefeed.storage.files import escape_surrogates
from icefeed.storage.store import Store

_FOLDER_KEY = "icefeed.folder."


class FeedTemplate:
    """An entry under `feeds` that stands for one feed for each folder."""

    def __init__(self, entry: FeedEntry, samples: Sequence[Settings], places: Places) -> None:
        """`samples` are for no folder in particular: the entry's own settings, then overrides."""
        assert entry.pattern
        self.entry = entry
        self.samples = samples
        self.settings = samples[0]
        self.top = Folder(entry.pattern.root, self.settings.source.file.exclude, places)
        """The folder below which the pattern begins."""
        self.root = self.top.root.rstrip("/")
        self.is_listed = False
        """Whether a listing of its folders has succeeded yet."""
        self.taken: set[str] = set()
        """The folders that have a feed."""
        self._pattern: FolderPattern = entry.pattern
        self._settings_by_folder: dict[str, Settings] = {}

    def list_folders(self, store: Store) -> list[str]:
        """Returns the URLs of the folders that match the pattern now."""
        return list(self._walk(store, self.root, depth=0))

    def folder_of(self, url: str) -> str | None:
        """Returns the folder whose feed would load this file, or None if the entry has no such."""
        if not is_in(url, self.root) or self.top.skip_reason(url):
            return None
        steps = self._steps_below_root(url)[:-1][: len(self._pattern.steps)]
        if not self._pattern.names_in(steps):
            return None
        return "/".join([self.root, *steps])

    def settings_for(self, folder: str) -> Settings:
        """Returns the settings of a folder's feed. Raises ConfigError if it cannot have one."""
        if folder not in self._settings_by_folder:
            self._settings_by_folder[folder] = self._make_settings(folder)
        return self._settings_by_folder[folder]

    def has_loaded(self, folder: str, table_properties: dict[str, str]) -> bool:
        """Whether a table with these properties was created by this folder's feed."""
        key = _FOLDER_KEY + self.settings_for(folder).job
        return table_properties.get(key) == escape_surrogates(folder)

    def folders_in(self, table_properties: dict[str, str]) -> list[str]:
        """Returns the folders that have loaded a table, of those that the entry means now."""
        recorded = [url for key, url in table_properties.items() if key.startswith(_FOLDER_KEY)]
        return [url for url in recorded if self.folder_of(f"{url}/file") == url]

    def warn_of_unused_overrides(self) -> None:
        """Warns of overrides that match no folder. A typo would leave a table the wrong keys."""
        if not self.taken:
            return
        used: set[str] = set()
        for folder in self.taken:
            if names := self._names_in(folder):
                used.update(self.entry.matching_overrides(names))
        for key in sorted(self.entry.overrides.keys() - used):
            log.warning(
                "feeds.%s.overrides.%s is for none of the folders so far.", self.entry.key, key
            )

    def _walk(self, store: Store, url: str, depth: int) -> Iterator[str]:
        steps = self._pattern.steps
        for name in sorted(store.folders(url)):
            below = f"{url}/{name}"
            if not (steps[depth].fullmatch(name) and self.top.enters(below)):
                continue
            if depth + 1 == len(steps):
                yield below
            else:
                yield from self._walk(store, below, depth + 1)

    def _make_settings(self, folder: str) -> Settings:
        names = self._names_in(folder)
        if not all(name.strip("_") for name in names.values()):
            raise ConfigError(
                f"{folder} has no Latin letter or digit to make a name of. Rename it, or "
                "give it a feed of its own and name it in source.file.exclude."
            )
        settings = self.entry.for_folder(folder, names)
        # The table records its folder, for `has_loaded`.
        record = {_FOLDER_KEY + settings.job: escape_surrogates(folder)}
        properties = settings.destination.properties | record
        destination = settings.destination.model_copy(update={"properties": properties})
        return settings.model_copy(update={"destination": destination})

    def _names_in(self, folder: str) -> dict[str, str]:
        """Returns what the pattern's placeholders stand for in this folder."""
        return self._pattern.names_in(self._steps_below_root(folder)) or {}

    def _steps_below_root(self, url: str) -> list[str]:
        return url[len(self.root) + 1 :].split("/")
