"""Finds the file that an event means, with a look at the object if the event says too little."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from icefeed.config.schemes import any_bucket
from icefeed.discovery.queue.queue import Event
from icefeed.errors import FileDenied, FileOverwritten
from icefeed.storage.files import SourceFile
from icefeed.storage.store import StillCopying, Store
from icefeed.worker.receipts import FILE_FAULTS, FileResult, unreadable_result


@dataclass(slots=True)
class Announcement:
    """A file that a held message announces to one feed."""

    release: Callable[[int], None]
    """Lets go of its message, to be delivered again in so many seconds. With 0 it is deleted."""
    event: Event
    file: SourceFile
    ready_at: float
    """When the file is old enough for source.file.min_file_age."""
    is_certain: bool
    """Whether `file` is fit to be read, or has a `failure`."""
    failure: FileResult | None = None
    is_being_copied: bool = False

    @classmethod
    def of(
        cls, release: Callable[[int], None], event: Event, micros: int, ready_at: float
    ) -> "Announcement":
        url = spellings(event)[0]
        file = SourceFile(url, event.size or 0, micros, event.etag, event.version_id)
        # A size of 0 is checked too, because an empty file is recorded without being read.
        is_certain = bool(event.etag and event.size and not event.decoded_key)
        return cls(release, event, file, ready_at, is_certain)

    def look_up(self, store: Store) -> None:
        """Completes `file` from the store, or sets `failure` or `is_being_copied`."""
        faults = []
        for url in spellings(self.event):
            try:
                found = _describe(store, url, self.event)
            except StillCopying:
                self.is_being_copied = True
                return
            except FILE_FAULTS as fault:
                faults.append(fault)
                continue
            if self.event.etag in (None, found.etag):
                # The event of an object that grows has only the time of its beginning.
                micros = found.modified_micros if self.event.may_grow else self.file.modified_micros
                self.file = replace(found, modified_micros=micros)
                break
        else:
            # With an ETag and a size, reading is left to find out what became of the file.
            if not (self.event.etag and self.event.size):
                self.failure = unreadable_result(
                    self.file, faults[0] if faults else FileOverwritten()
                )
        self.is_certain = True


def spellings(event: Event) -> list[str]:
    """Returns the URLs that an event may mean, the likelier first."""
    return [
        f"{any_bucket(event.cloud)}{event.bucket}/{key}"
        for key in (event.key, event.decoded_key)
        if key
    ]


def _describe(store: Store, url: str, event: Event) -> SourceFile:
    try:
        return store.describe(url, event.version_id)
    except FileDenied:
        if event.version_id is None:
            raise
    return store.describe(url)  # The job may lack only s3:GetObjectVersion.
