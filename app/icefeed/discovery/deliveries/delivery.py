"""A delivery, the states that it can be in, and the rules that decide which one it is in.

The state comes from comparing a delivery, as a listing shows it, with the ledger's last entry for
it. A producer may leave the old success file in place while it writes a delivery again, so changed
parts alone never make a delivery load. The first rule that holds decides:

1. The ledger has no entry for it: NEW.
2. Its success file is newer than the one in the ledger: REWRITTEN.
3. A part has another size than its manifest gives: UNFINISHED.
4. Its success file and its parts are those in the ledger: SETTLED.
5. It is a single file, with other content than before: REWRITTEN.
6. It has no parts left, or it has landed and has no new part: CLEARED.
7. Its success file has the same time as in the ledger, and
   a. it had failed, and has at least as many parts as it had then: CORRECTED;
   b. it has landed, has only gained parts, and no part is older than the success file:
      BEING_COPIED;
   c. it has landed, and has only gained parts that its manifest calls optional: SUPPLEMENTED;
   d. it has landed, and no part is newer than the success file: REWRITTEN.
8. In any other case: BEING_REWRITTEN.

A delivery that still lacks a file is UNFINISHED whatever these rules say, unless they find it
SETTLED or CLEARED. A manifest that has a new part does not lack those parts that have loaded and
were cleared away.

The state says whether a delivery is due. `DeliveryFinder` then waits until a due one has stopped
changing, and `DeliveryPlanner` decides what it does to the table. docs/deliveries.md tells all this
from the user's side.
"""

import hashlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from icefeed.discovery.deliveries.manifests import MissingFile
from icefeed.ledger.entries import Entry
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING, SUPERSEDED
from icefeed.storage.files import SourceFile, escape_surrogates
from icefeed.worker.receipts import Outcome


class DeliveryState(Enum):
    """Where a delivery stands. In each state it is either waiting, due or settled."""

    UNFINISHED = auto()
    """Waiting: it lacks its success file, its first part, or a file that its manifest names."""
    BEING_REWRITTEN = auto()
    """Waiting: its parts have changed, and its success file has not been written again."""

    NEW = auto()
    """Due: it is complete, and the ledger has no entry for it."""
    REWRITTEN = auto()
    """Due: it has been written, or at least marked, again."""
    CORRECTED = auto()
    """Due: it had failed, and its parts have changed since."""
    BEING_COPIED = auto()
    """Due: it landed while it was being copied, and the copy has brought more parts."""
    SUPPLEMENTED = auto()
    """Due: it landed without some optional files of its manifest, and one of them has come."""

    SETTLED = auto()
    """Settled: it is just as the ledger last saw it, whether it then landed or not."""
    CLEARED = auto()
    """Settled: files have been taken away, as `after_load` does, and it has nothing new to load."""


_WAITING_STATES = (DeliveryState.UNFINISHED, DeliveryState.BEING_REWRITTEN)
_SETTLED_STATES = (DeliveryState.SETTLED, DeliveryState.CLEARED)


@dataclass(frozen=True)
class Delivery:
    """Files that load in one commit, or not at all."""

    url: str
    """The URL of its folder, with a slash at the end; or of its manifest, or of its only file."""
    name: str
    """Decides which of two deliveries is the newer. A single file's name is its time."""
    parts: tuple[SourceFile, ...]
    success_file: SourceFile | None
    """The file that says it is complete: such as `_SUCCESS`, its manifest, or its only file."""
    waits_for: str | None = None
    """What it lacks, in words that follow "it waits for". A settled one waits for nothing, even
    if it lacks something."""
    problem: str | None = None
    """Why its manifest cannot be read."""
    last: Entry | None = None
    """The ledger's last entry for it."""
    state: DeliveryState = DeliveryState.NEW
    missing: tuple[MissingFile, ...] = ()
    """The files that its manifest requires and that are not there."""
    missing_optional: tuple[MissingFile, ...] = ()
    """The optional files of its manifest that are not there."""
    cleared_sizes: Mapping[str, int | None] = field(default_factory=dict)
    """The URLs of the parts that its manifest names and that have loaded and were cleared away,
    each with the size that the manifest gives, if any."""
    named_by_others: Container[str] = ()
    """The URLs that other manifests name."""
    is_empty: bool = False
    """Whether its manifest says that it has no files."""

    @property
    def is_waiting(self) -> bool:
        """Whether it cannot load until the producer has written what `waits_for` says."""
        return self.state in _WAITING_STATES

    @property
    def is_settled(self) -> bool:
        """Whether it has nothing that the ledger has not seen."""
        return self.state in _SETTLED_STATES

    @property
    def is_due(self) -> bool:
        """Whether it is to be planned, and so loaded, skipped or failed."""
        return not (self.is_waiting or self.is_settled)

    @property
    def is_at_rest(self) -> bool:
        """Whether it is settled, has its success file and has not failed, as `after_load` needs."""
        if not (self.is_settled and self.success_file and self.last):
            return False
        return self.last.result.outcome != Outcome.FAILED

    @property
    def was_passed_over(self) -> bool:
        """Whether it was skipped as there before the job's first start, or as superseded."""
        return self.last is not None and self.last.result.reason in (EXISTING, SUPERSEDED)

    @property
    def is_one_file(self) -> bool:
        return self.parts == (self.success_file,)

    @property
    def changed_micros(self) -> int:
        """The time of its newest file."""
        return max(file.modified_micros for file in (*self.parts, self.as_file))

    @cached_property
    def as_file(self) -> SourceFile:
        """The file that stands for the whole delivery in the ledger.

        It has the success file's time. Its ETag is a digest of all the delivery's files, a dash,
        and the number of parts. A single file stands for itself.
        """
        if self.is_one_file:
            return self.parts[0]
        success_file = self.success_file or SourceFile("", 0, 0)
        identities = [file.identity for file in (success_file, *self.parts)]
        text = repr([success_file.modified_micros, *identities])
        digest = hashlib.sha256(escape_surrogates(text).encode()).hexdigest()[:32]
        return SourceFile(self.url, 0, success_file.modified_micros, f"{digest}-{len(self.parts)}")


def last_delivery_entries(ledger: Ledger, deliveries: Iterable[Delivery]) -> dict[str, Entry]:
    """Returns the ledger's last entry for each of the deliveries that it knows, by URL."""
    entries = ledger.entries().unreplaced_at(delivery.url for delivery in deliveries)
    return {entry.file.url: entry for entry in entries if entry.result.outcome != Outcome.GONE}


def with_first_state(delivery: Delivery) -> Delivery:
    """Returns a delivery that was just listed, in the state that it has without a ledger entry."""
    return replace(delivery, state=DeliveryState.UNFINISHED) if delivery.waits_for else delivery


def with_state(delivery: Delivery, last: Entry | None, ledger: Ledger) -> Delivery:
    """Returns a listed delivery in the state that follows from the ledger's last entry for it."""
    if last is None:
        return with_first_state(delivery)
    if ledger.state.cleared_before_micros is not None:
        delivery = _without_cleared_parts(delivery, ledger.index)
    state = _state_since(last, delivery, ledger.index)
    waits_for = delivery.waits_for
    if waits_for and state not in _SETTLED_STATES:
        state = DeliveryState.UNFINISHED
    elif state is DeliveryState.BEING_REWRITTEN and delivery.success_file:
        waits_for = f"{delivery.success_file.name} to be written again, as its parts have changed"
    return replace(delivery, last=last, state=state, waits_for=waits_for)


def _without_cleared_parts(delivery: Delivery, index: Index) -> Delivery:
    """Ends the wait of a manifest that has a new part, if all that it lacks has loaded before."""
    if not (delivery.missing and index.new_if_listed(delivery.parts)):
        return delivery
    cleared_sizes = {}
    for missing in delivery.missing:
        loaded = index.at_known_paths([SourceFile(url, 0, 0) for url in missing.places])
        if missing.found or not loaded:
            return delivery
        cleared_sizes[loaded[0].url] = missing.size
    return replace(delivery, waits_for=None, cleared_sizes=cleared_sizes)


def _state_since(last: Entry, delivery: Delivery, index: Index) -> DeliveryState:
    """Applies rules 2 to 8 to a delivery that the ledger knows."""
    present = delivery.as_file
    if present.modified_micros > last.file.modified_micros:
        return DeliveryState.REWRITTEN
    if any(missing.found for missing in delivery.missing):
        return DeliveryState.UNFINISHED
    if present.identity == last.file.identity:
        return DeliveryState.SETTLED
    if delivery.is_one_file:
        return DeliveryState.REWRITTEN
    if not (delivery.parts or delivery.problem):
        return DeliveryState.CLEARED
    if last.result.outcome == Outcome.DELIVERED:
        return _state_since_landing(last, delivery, index)
    if last.result.outcome == Outcome.FAILED:
        return _state_since_failure(last, delivery)
    return DeliveryState.BEING_REWRITTEN


def _state_since_failure(last: Entry, delivery: Delivery) -> DeliveryState:
    """Returns the state of a failed delivery whose files differ, with no newer success file."""
    # Fewer parts are no correction: a broken part that was deleted may be about to be sent again.
    if _has_same_success_time(last, delivery) and len(delivery.parts) >= _part_count(last):
        return DeliveryState.CORRECTED
    return DeliveryState.BEING_REWRITTEN


def _state_since_landing(last: Entry, delivery: Delivery, index: Index) -> DeliveryState:
    """Returns the state of a landed delivery whose files differ, with no newer success file."""
    new_parts = index.new_if_listed(delivery.parts)
    if not new_parts:
        return DeliveryState.CLEARED
    if not _has_same_success_time(last, delivery):
        return DeliveryState.BEING_REWRITTEN
    success_micros = delivery.as_file.modified_micros
    has_only_gained_parts = len(delivery.parts) - len(new_parts) == _part_count(last)
    if has_only_gained_parts:
        # A copy goes by name, and so brings `_SUCCESS` before all parts.
        if all(part.modified_micros >= success_micros for part in delivery.parts):
            return DeliveryState.BEING_COPIED
        if all(part.declared and part.declared.is_optional for part in new_parts):
            return DeliveryState.SUPPLEMENTED
    # S3's times are whole seconds, so a success file that was written again may keep its time.
    if delivery.changed_micros == success_micros:
        return DeliveryState.REWRITTEN
    return DeliveryState.BEING_REWRITTEN


def _has_same_success_time(last: Entry, delivery: Delivery) -> bool:
    return delivery.as_file.modified_micros == last.file.modified_micros


def _part_count(entry: Entry) -> int:
    """Returns how many parts the delivery had when it was recorded. See `Delivery.as_file`."""
    return int((entry.file.etag or "0").rpartition("-")[2])
