"""Groups the source's files into deliveries, and says which are complete and new."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from icefeed.config.settings import DeliverySettings
from icefeed.discovery.deliveries.manifests import Manifests, MissingFile, describe_missing
from icefeed.discovery.paths.folder import Folder, has_hidden_name
from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.file_rules import matcher
from icefeed.ledger.entries import Entry
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.storage.files import SourceFile, resolved, storable
from icefeed.storage.store import Store
from icefeed.worker.receipts import Outcome


@dataclass(frozen=True)
class Delivery:
    """Files that load in one commit, or not at all."""

    url: str
    """Of its folder, with a slash; or of its manifest, or of its only file."""
    name: str
    """What says which of two is the newer."""
    parts: tuple[SourceFile, ...]
    success_file: SourceFile | None
    waits_for: str | None = None
    problem: str | None = None
    last: Entry | None = None
    """What the ledger last said of it."""
    is_settled: bool = False
    """Nothing has happened to it since."""
    cleared_sizes: Mapping[str, int | None] = field(default_factory=dict)
    """Where its manifest names parts that have loaded and were cleared, with any sizes it gives."""
    named_by_others: Container[str] = ()
    """The URLs that other manifests name."""
    missing: tuple[MissingFile, ...] = ()
    missing_optional: tuple[MissingFile, ...] = ()
    """The optional files of its manifest that are not there."""
    is_empty: bool = False
    """Its manifest says that it has no files."""

    @property
    def marker(self) -> SourceFile | None:
        """Another name for `success_file`."""
        return self.success_file

    @property
    def is_due(self) -> bool:
        return not (self.is_settled or self.waits_for)

    @property
    def is_one_file(self) -> bool:
        return self.parts == (self.success_file,)

    @property
    def changed_micros(self) -> int:
        """When it last changed."""
        return max(file.modified_micros for file in (*self.parts, self.as_file))

    @cached_property
    def as_file(self) -> SourceFile:
        """What stands for it in the ledger. It has the marker's time."""
        if self.is_one_file:
            return self.parts[0]
        marker = self.success_file or SourceFile("", 0, 0)
        whole = repr([marker.modified_micros, *(file.identity for file in (marker, *self.parts))])
        digest = hashlib.sha256(storable(whole).encode()).hexdigest()[:32]
        return SourceFile(self.url, 0, marker.modified_micros, f"{digest}-{len(self.parts)}")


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
        """Says of each delivery whether it is due, given what the ledger last said of it."""
        deliveries = self.deliveries
        if ledger.state.cleared_before_micros is not None:
            deliveries = [
                _without_cleared(one, ledger.index) if one.url in last else one
                for one in deliveries
            ]
        return replace(
            self, deliveries=[_judged(d, last.get(d.url), ledger.index) for d in deliveries]
        )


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
            return Found(_with_shared([self._as_named(d, files, store) for d in deliveries]), [])
        taken = {part for one in deliveries for part in one.parts}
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


def _without_cleared(delivery: Delivery, index: Index) -> Delivery:
    """A manifest that has a new part need not wait for those that have loaded and are gone."""
    if not (delivery.missing and index.unrecorded(delivery.parts)):
        return delivery
    absent = {}
    for one in delivery.missing:
        loaded = index.at_known_paths([SourceFile(url, 0, 0) for url in one.places])
        if one.found or not loaded:
            return delivery
        absent[loaded[0].url] = one.size
    return replace(delivery, waits_for=None, cleared_sizes=absent)


def last_delivery_entries(ledger: Ledger, deliveries: Iterable[Delivery]) -> dict[str, Entry]:
    entries = ledger.entries().as_recorded(one.url for one in deliveries)
    return {entry.file.url: entry for entry in entries if entry.result.outcome != Outcome.GONE}


def _judged(delivery: Delivery, last: Entry | None, index: Index) -> Delivery:
    """A writer may leave the old marker in place while it writes a delivery again."""
    if last is None:
        return delivery
    delivery, row, outcome = replace(delivery, last=last), delivery.as_file, last.result.outcome
    if row.modified_micros > last.file.modified_micros:
        return delivery
    if any(one.found for one in delivery.missing):  # A part has another size now.
        return delivery
    if delivery.is_one_file or row.identity == last.file.identity:
        return replace(delivery, is_settled=row.identity == last.file.identity)
    parts, has_landed = delivery.parts, outcome == Outcome.DELIVERED
    new = index.unrecorded(parts) if has_landed else parts
    if not (parts or delivery.problem) or (has_landed and not new):  # Some were cleared away.
        return replace(delivery, is_settled=True)
    if (marked := row.modified_micros) == last.file.modified_micros:
        had = int((last.file.etag or "0").rpartition("-")[2])
        # A broken part that was deleted may be about to be sent again.
        is_corrected = outcome == Outcome.FAILED and len(parts) >= had
        # A copy goes by name, and so brings `_SUCCESS` before all parts.
        is_copy = len(parts) - len(new) == had and all(p.modified_micros >= marked for p in parts)
        are_optional = all(part.declared and part.declared.is_optional for part in new)
        is_completed = is_copy or (are_optional and len(parts) - len(new) == had)
        # S3's times are whole seconds.
        if is_corrected or (has_landed and (is_completed or delivery.changed_micros == marked)):
            return delivery
    if delivery.waits_for or not delivery.success_file:
        return delivery
    again = f"{delivery.success_file.name} to be written again, as its parts have changed"
    return replace(delivery, waits_for=again)
