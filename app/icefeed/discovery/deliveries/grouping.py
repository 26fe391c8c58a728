"""Groups the source's files into deliveries, and says which are complete and new."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from icefeed.config.settings import DeliverySettings
from icefeed.discovery.deliveries.delivery import Delivery as Delivery
from icefeed.discovery.deliveries.delivery import (
    last_delivery_entries,
    with_first_state,
    with_state,
)
from icefeed.discovery.deliveries.manifests import Manifests, describe_missing
from icefeed.discovery.paths.folder import Folder, has_hidden_name
from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.file_rules import matcher
from icefeed.ledger.entries import Entry
from icefeed.ledger.ledger import Ledger
from icefeed.storage.files import SourceFile, resolved
from icefeed.storage.store import Store


@dataclass(frozen=True)
class _NamedByOthers:
    """A view of the URLs that all manifests name, so that none needs a copy of them."""

    times: Counter[str]
    own: set[str]

    def __contains__(self, url: object) -> bool:
        return self.times[str(url)] > (url in self.own)


def rank(name: str) -> list[str | int]:
    """Numbers count by their value, so that run=10 follows run=9."""
    return [int(one) if i % 2 else one for i, one in enumerate(re.split("([0-9]+)", name))]


@dataclass(frozen=True)
class Found:
    """What one listing shows."""

    deliveries: list[Delivery]
    """The oldest first."""
    strays: list[SourceFile]
    """They look like data, and are in none of them."""

    def with_states(self, last: Mapping[str, Entry], ledger: Ledger) -> "Found":
        """Returns the listing with each delivery's state, given the ledger's last entries."""
        deliveries = [with_state(d, last.get(d.url), ledger) for d in self.deliveries]
        return replace(self, deliveries=deliveries)


class DeliveryLayout:
    """Where the config says that deliveries are."""

    def __init__(self, source: Folder, settings: DeliverySettings) -> None:
        self._source = source
        self.root = source.root.rstrip("/") + "/"
        self._settings = settings
        self._folder = (settings.folder or "").strip("/").removeprefix("./")
        self._is_delivery = matcher([self._folder])
        self._is_marker = matcher([settings.manifest or settings.complete_when])
        self._manifests = Manifests(self.root)

    def reaches(self, url: str) -> bool:
        """Whether the source's listing comes to this delivery's folder or manifest."""
        return self._source.reaches(url)

    def scope_of(self, url: str) -> str:
        """Returns the real folder of the file's delivery, in which a file counts once.

        Two deliveries may each have a link to one file, and a manifest may name any link.
        """
        if self._settings.manifest:
            return "" if self.is_marker(url) else url
        home = self._home(url)
        return resolved(home) if home else url

    def is_marker(self, url: str) -> bool:
        if not (self._settings.is_of_folders and self._source.reaches(url)):
            return False
        home = self._home(url) if self._folder else self.root
        return home is not None and self._is_marker(url[len(home) :])

    def find(self, store: Store) -> Found:
        listed = sorted(self._source.files(store, True, self.is_marker), key=lambda file: file.url)
        markers = {file for file in listed if self.is_marker(file.url)}
        files = {file.url: file for file in listed if file not in markers}
        takes_all = self._source.takes_hidden_names
        data = [file for file in files.values() if takes_all or not has_hidden_name(file.url)]
        if self._folder:
            deliveries = list(self._of_folders(data, markers))
        elif self._settings.manifest:
            deliveries = [Delivery(m.url, m.url[len(self.root) :], (), m) for m in markers]
        else:
            deliveries = [Delivery(f.url, str(f.modified_micros), (f,), f) for f in data]
        deliveries.sort(key=lambda one: (rank(one.name), one.url))
        if self._settings.manifest:  # What it does not name is not meant to load.
            self._manifests.keep_only(markers)
            deliveries = _with_shared([self._as_named(d, files, store) for d in deliveries])
            return Found(list(map(with_first_state, deliveries)), [])
        taken = {part for one in deliveries for part in one.parts}
        deliveries = list(map(with_first_state, deliveries))
        return Found(deliveries, [file for file in files.values() if file not in taken])

    def held_against(self, store: Store, ledger: Ledger | None) -> Found:
        found = self.find(store)
        return (
            found.with_states(last_delivery_entries(ledger, found.deliveries), ledger)
            if ledger
            else found
        )

    def _home(self, url: str) -> str | None:
        """The folder of the delivery that the file is in."""
        if self._folder == ".":
            return self.root
        above = accumulate(url[len(self.root) :].split("/")[:-1], "{}/{}".format)
        return next((f"{self.root}{one}/" for one in above if self._is_delivery(one)), None)

    def _of_folders(
        self, data: Sequence[SourceFile], markers: set[SourceFile]
    ) -> Iterable[Delivery]:
        parts = defaultdict(list)
        for file in data:
            parts[self._home(file.url)].append(file)
        in_time = sorted(markers, key=lambda file: (file.modified_micros, file.url))
        newest = {self._home(marker.url): marker for marker in in_time}
        kind = "manifest" if self._settings.manifest else "marker"
        lacking = f"its {kind} {self._settings.manifest or self._settings.complete_when}"
        for home in filter(None, parts.keys() | newest.keys()):
            waits_for = lacking if home not in newest else None if parts[home] else "its first part"
            yield Delivery(
                home, home[len(self.root) : -1], tuple(parts[home]), newest.get(home), waits_for
            )

    def _as_named(
        self, delivery: Delivery, files: Mapping[str, SourceFile], store: Store
    ) -> Delivery:
        if delivery.success_file is None:
            return delivery
        try:
            parts, lacking = self._manifests.parts(delivery.success_file, files, store)
        except FileGone:
            return replace(delivery, waits_for="its manifest, which is being written")
        except BrokenFile as error:
            return replace(delivery, parts=(), waits_for=None, problem=str(error))
        # As for Redshift's COPY, there must be at least one file.
        optional = tuple(one for one in lacking if one.is_optional and parts)
        needed = tuple(one for one in lacking if not (one.is_optional and parts))
        return replace(
            delivery,
            parts=parts,
            missing=needed,
            missing_optional=optional,
            is_empty=not (parts or lacking),
            waits_for=describe_missing(needed),
        )


def _with_shared(deliveries: list[Delivery]) -> list[Delivery]:
    """Tells each delivery which files the other manifests name."""
    named = [
        {part.url for part in one.parts}
        | {url for part in (*one.missing, *one.missing_optional) for url in part.places}
        for one in deliveries
    ]
    times = Counter(url for urls in named for url in urls)
    return [
        replace(one, named_by_others=_NamedByOthers(times, own))
        for one, own in zip(deliveries, named, strict=True)
    ]
