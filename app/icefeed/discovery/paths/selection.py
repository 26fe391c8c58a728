"""Which files a feed takes, whether they are listed or announced."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from icefeed.config.schemes import any_bucket, cloud_of, is_any_bucket
from icefeed.config.settings import FileSettings, QueueSettings, Settings
from icefeed.discovery.deliveries.grouping import DeliveryLayout
from icefeed.discovery.paths.folder import EXCLUDED, LITTER, NOT_DATA, OUTSIDE, Folder, is_in
from icefeed.discovery.paths.places import Places
from icefeed.errors import ConfigError
from icefeed.storage.files import SourceFile, bucket_and_key, canonical, is_local, is_s3, resolved
from icefeed.storage.store import Store


class Selection:
    """The folders that the config names, less what it excludes and the job's own files."""

    def __init__(
        self, file: FileSettings, queue: QueueSettings | None, places: Places | None = None
    ) -> None:
        self.places = places = places or Places()
        path = Folder(file.path, file.exclude, None if queue else places) if file.path else None
        self.listed = None if queue else path
        """That which each trigger lists. It then has the only say."""
        queue = queue or QueueSettings()
        self.backfill = Folder(queue.backfill.path, file.exclude) if queue.backfill else None
        self.source = queue.url.text if queue.url else "the queue"
        # A queue has no folder to start from, so every `key=value` folder of a key fills a field.
        self.root = anywhere = any_bucket(queue.cloud(file.path))
        if self.listed:
            self.source, self.root = self.listed.source, self.listed.root
        self._exclude = file.exclude
        self._included = [Folder(_whole(one, anywhere), file.exclude) for one in queue.include]
        # Hidden names and `exclude` count from these, as in a listing.
        self._homes = [folder for folder in (self.backfill, path) if folder]
        self.path = None if queue.include or self.listed else path
        """Unless it is a placeholder, the rest of its bucket is skipped."""
        self.takes_hidden_names = any(
            one.takes_hidden_names for one in [*self._included, self.listed] if one
        )
        named = [folder for folder in self._included if not is_any_bucket(folder.root)]
        self.folders = named or self._homes[:1]
        """Where files are expected, as far as the config says."""
        self.is_guessing = not (named or self.backfill or self.listed)
        """Only source.file.path says so, which may be left over from an example."""
        self.roots = {one.root.rstrip("/") for one in (*self._included, self.listed) if one} or {
            anywhere.rstrip("/")
        }
        """Every file that it takes is in one of these."""
        places.add_sources(*(folder.root for folder in (*named, *self._homes)))
        self.layout: DeliveryLayout | None = None
        """Set if the files come in deliveries."""

    @classmethod
    def of(cls, settings: Settings, places: Places | None = None) -> "Selection":
        """Deliveries are listed, even where a queue says when."""
        source = settings.source
        selection = cls(source.file, None if settings.has_deliveries else source.queue, places)
        if settings.has_deliveries and (listed := selection.listed):
            selection.layout = DeliveryLayout(listed, source.delivery)
            if source.delivery.is_of_folders:
                listed.scope_of = selection.layout.scope_of
        if source.after_load.action == "tag" and not is_s3(selection.root):
            raise ConfigError.at(
                "source.after_load.action", "only S3 has tags. Move or delete files."
            )
        if source.after_load.to:
            selection._keep_out(canonical(source.after_load.to).rstrip("/"))
        return selection

    def is_marker(self, url: str) -> bool:
        return bool(self.layout and self.layout.is_marker(url))

    def skip_reason(self, url: str, size: int | None = None) -> str | None:
        if self.listed:
            return self.listed.skip_reason(url, size)
        if url.endswith("/") or self.places.is_written(url):
            return NOT_DATA
        included = {folder: folder.skip_reason(url, size) for folder in self._included}
        found = {verdict for s, verdict in included.items() if not is_any_bucket(s.root)}
        found |= {folder.skip_reason(url, size) for folder in self._homes}
        found.discard(OUTSIDE)
        found = found or {whole_bucket(url, self._exclude).skip_reason(url, size)}
        if EXCLUDED in found:
            return EXCLUDED
        if None not in found:
            return LITTER if LITTER in found else NOT_DATA
        return OUTSIDE if set(included.values()) == {OUTSIDE} else None

    def under_own_urls(self, files: Sequence[SourceFile]) -> dict[SourceFile, list[SourceFile]]:
        """Returns another feed's files under this feed's own URLs, which links may make others."""
        if not (self.listed and is_local(self.root)):
            return {file: [file] for file in files}
        links = self.listed.links()
        urls = {file: self.listed.urls_of(resolved(file.url), links) for file in files}
        return {
            file: [replace(file, url=url) for url in urls[file] or [file.url]] for file in files
        }

    def is_outside_path(self, url: str) -> bool:
        if self.path is None or bucket_and_key(url)[0] != bucket_and_key(self.path.root)[0]:
            return False
        return all(folder.skip_reason(url) == OUTSIDE for folder in self._homes)

    def files(self, store: Store, with_hidden_names: bool = False) -> Iterator[SourceFile]:
        """What is there now, for commands that must not take messages off the queue."""
        if not self.folders:
            raise ConfigError(
                "The config names a queue, but no folder to look in. Name the files, or set "
                "source.queue.include."
            )
        if self.layout:
            yield from (part for one in self.layout.find(store).deliveries for part in one.parts)
            return
        if self.listed:
            yield from self.listed.files(store, with_hidden_names)
            return
        seen: set[str] = set()
        for folder in self.folders:
            for file in folder.files(store, with_hidden_names):
                if file.url not in seen and not self.skip_reason(file.url):
                    seen.add(file.url)
                    yield file

    def _keep_out(self, archive: str) -> None:
        """The config itself must do so, or the moved files would load once `to` has changed."""
        if cloud_of(archive) != cloud_of(self.root):
            raise ConfigError.at(
                "source.after_load.to", "must be on the source's cloud, or both local."
            )
        for folder in (*self.folders, *self._homes):
            holds_source = is_in(folder.root, archive) or is_in(
                resolved(folder.root), resolved(archive)
            )
            if holds_source or folder.takes_in(archive):
                raise ConfigError.at(
                    "source.after_load.to",
                    f"overlaps {folder.path}, so the moved files would load "
                    "again. Choose a folder beside it, or one whose name starts with _.",
                )
        self.places.add_written(archive)


def whole_bucket(url: str, exclude: tuple[str, ...]) -> Folder:
    return _whole_bucket(f"{url.partition('://')[0]}://{bucket_and_key(url)[0]}/", exclude)


@lru_cache(maxsize=64)
def _whole_bucket(root: str, exclude: tuple[str, ...]) -> Folder:
    return Folder(root, exclude)


def _whole(glob: str, anywhere: str) -> str:
    return glob if "://" in glob else f"{anywhere}*/{'' if '/' in glob else '**/'}{glob}"
