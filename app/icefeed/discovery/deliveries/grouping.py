"""Groups the source's files into deliveries: by folder, by manifest, or each file by itself."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from icefeed.config.settings import DeliverySettings
from icefeed.discovery.deliveries.delivery import (
    Delivery,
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
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store


def natural_order(name: str) -> list[str | int]:
    """Returns the key by which deliveries' names sort: numbers by value, so run=10 after run=9."""
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]


@dataclass(frozen=True)
class DeliveryListing:
    """The deliveries that one listing of the source shows."""

    deliveries: list[Delivery]
    """All of them, the oldest first."""
    unassigned: list[SourceFile]
    """The files that look like data, and are in no delivery."""

    def with_states(self, last_entries: Mapping[str, Entry], ledger: Ledger) -> "DeliveryListing":
        """Returns the listing with each delivery's state, given the ledger's last entries."""
        deliveries = [
            with_state(delivery, last_entries.get(delivery.url), ledger)
            for delivery in self.deliveries
        ]
        return replace(self, deliveries=deliveries)


class DeliveryLayout:
    """Finds the deliveries where `source.delivery` says that they are."""

    def __init__(self, source: Folder, settings: DeliverySettings) -> None:
        self.root = source.root.rstrip("/") + "/"
        self._source = source
        self._settings = settings
        self._folder_glob = (settings.folder or "").strip("/").removeprefix("./")
        self._success_glob = settings.manifest or settings.complete_when
        self._matches_folder = matcher([self._folder_glob])
        self._matches_success_file = matcher([self._success_glob])
        self._manifests = Manifests(self.root)

    def reaches(self, url: str) -> bool:
        """Whether the source's listing comes to this delivery's folder or manifest."""
        return self._source.reaches(url)

    def scope_of(self, url: str) -> str:
        """Returns the real folder of the file's delivery, in which a file counts once.

        Two deliveries may each have a link to one file, and a manifest may name any link.
        """
        if self._settings.manifest:
            return "" if self.is_success_file(url) else url
        folder = self._delivery_folder(url)
        return self._source.resolve(folder) if folder else url

    def is_success_file(self, url: str) -> bool:
        """Whether the file is a delivery's success file or manifest."""
        if not (self._settings.has_folders and self._source.reaches(url)):
            return False
        folder = self._delivery_folder(url) if self._folder_glob else self.root
        return folder is not None and self._matches_success_file(url[len(folder) :])

    def find(self, store: Store) -> DeliveryListing:
        """Lists the deliveries without asking the ledger, so each is new or unfinished."""
        listing = self._source.files(store, with_hidden_names=True, also=self.is_success_file)
        listed = sorted(listing, key=lambda file: file.url)
        success_files = {file for file in listed if self.is_success_file(file.url)}
        files = {file.url: file for file in listed if file not in success_files}
        deliveries = self._group(files.values(), success_files)
        deliveries.sort(key=lambda delivery: (natural_order(delivery.name), delivery.url))
        if self._settings.manifest:
            self._manifests.keep_only(success_files)
            deliveries = [self._with_named_parts(delivery, files, store) for delivery in deliveries]
            deliveries = _with_named_by_others(deliveries)
            unassigned = []  # What no manifest names is not meant to load.
        else:
            parts = {part for delivery in deliveries for part in delivery.parts}
            unassigned = [file for file in files.values() if file not in parts]
        return DeliveryListing([with_first_state(delivery) for delivery in deliveries], unassigned)

    def find_with_states(self, store: Store, ledger: Ledger | None) -> DeliveryListing:
        """Lists the deliveries, each in the state that follows from the ledger, if there is one."""
        listing = self.find(store)
        if ledger is None:
            return listing
        return listing.with_states(last_delivery_entries(ledger, listing.deliveries), ledger)

    def _group(self, files: Iterable[SourceFile], success_files: set[SourceFile]) -> list[Delivery]:
        """Makes the deliveries of a listing. Their manifests are not read yet."""
        takes_hidden_names = self._source.takes_hidden_names
        data = [file for file in files if takes_hidden_names or not has_hidden_name(file.url)]
        if self._folder_glob:
            return list(self._group_by_folder(data, success_files))
        if self._settings.manifest:
            return [
                Delivery(file.url, name=file.url[len(self.root) :], parts=(), success_file=file)
                for file in success_files
            ]
        return [
            Delivery(file.url, name=str(file.modified_micros), parts=(file,), success_file=file)
            for file in data
        ]

    def _delivery_folder(self, url: str) -> str | None:
        """Returns the folder of the delivery that the file is in, if any."""
        if self._folder_glob == ".":
            return self.root
        for path in accumulate(url[len(self.root) :].split("/")[:-1], "{}/{}".format):
            if self._matches_folder(path):
                return f"{self.root}{path}/"
        return None

    def _group_by_folder(
        self, data: Sequence[SourceFile], success_files: set[SourceFile]
    ) -> Iterator[Delivery]:
        """Yields a delivery for each matching folder. Its newest success file counts."""
        parts = defaultdict(list)
        for file in data:
            parts[self._delivery_folder(file.url)].append(file)
        oldest_first = sorted(success_files, key=lambda file: (file.modified_micros, file.url))
        newest = {self._delivery_folder(file.url): file for file in oldest_first}
        kind = "manifest" if self._settings.manifest else "marker"
        for folder in filter(None, parts.keys() | newest.keys()):
            waits_for = None
            if folder not in newest:
                waits_for = f"its {kind} {self._success_glob}"
            elif not parts[folder]:
                waits_for = "its first part"
            name = folder[len(self.root) : -1]
            yield Delivery(folder, name, tuple(parts[folder]), newest.get(folder), waits_for)

    def _with_named_parts(
        self, delivery: Delivery, files: Mapping[str, SourceFile], store: Store
    ) -> Delivery:
        """Reads the delivery's manifest, and returns it with the parts that this names."""
        if delivery.success_file is None:
            return delivery
        try:
            parts, missing = self._manifests.parts(delivery.success_file, files, store)
        except FileGone:
            return replace(delivery, waits_for="its manifest, which is being written")
        except BrokenFile as error:
            return replace(delivery, parts=(), waits_for=None, problem=str(error))
        # As for Redshift's COPY, there must be at least one file.
        optional = tuple(file for file in missing if file.is_optional and parts)
        required = tuple(file for file in missing if not (file.is_optional and parts))
        return replace(
            delivery,
            parts=parts,
            missing=required,
            missing_optional=optional,
            is_empty=not (parts or missing),
            waits_for=describe_missing(required),
        )


@dataclass(frozen=True)
class _NamedByOthers:
    """The URLs that manifests other than one name. It is a view, so no delivery needs a copy."""

    manifests_naming: Counter[str]
    """How many manifests name each URL."""
    own_urls: set[str]

    def __contains__(self, url: object) -> bool:
        own_count = 1 if url in self.own_urls else 0
        return self.manifests_naming[str(url)] > own_count


def _with_named_by_others(deliveries: list[Delivery]) -> list[Delivery]:
    """Tells each delivery which files the other manifests name."""
    named = [_named_urls(delivery) for delivery in deliveries]
    manifests_naming = Counter(url for urls in named for url in urls)
    return [
        replace(delivery, named_by_others=_NamedByOthers(manifests_naming, urls))
        for delivery, urls in zip(deliveries, named, strict=True)
    ]


def _named_urls(delivery: Delivery) -> set[str]:
    """Returns the URLs of the delivery's parts, and those at which its missing ones may come."""
    urls = {part.url for part in delivery.parts}
    for missing in (*delivery.missing, *delivery.missing_optional):
        urls.update(missing.places)
    return urls
