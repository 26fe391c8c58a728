"""What a feed needs of a queue of notifications."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

Kind = Literal["created", "removed", "other"]


@dataclass(frozen=True, slots=True)
class Message:
    """A message, as the queue has delivered it once."""

    id: str
    handle: str
    """Names this delivery. Deleting with an older one may succeed and delete nothing."""
    body: str
    sent_micros: int


@dataclass(frozen=True)
class Depth:
    """How many messages a queue has. The counts may lag by a minute."""

    visible: int
    hidden: int
    delayed: int

    @property
    def total(self) -> int:
        return self.visible + self.hidden + self.delayed


@dataclass(frozen=True)
class EntryFailure:
    """Why a call failed for one of its messages."""

    code: str
    is_transient: bool


@dataclass(frozen=True, slots=True)
class Event:
    """What happened to one object."""

    kind: Kind
    name: str
    bucket: str
    key: str
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    micros: int | None = None
    decoded_key: str | None = None
    """What the key is if EventBridge encoded it after all; AWS does not say that it never does."""
    cloud: str = "s3"
    may_grow: bool = False
    """Whether more can be appended to the object without another event."""


@dataclass
class Notification:
    """What the body of a message says."""

    events: list[Event] = field(default_factory=list)
    is_test: bool = False
    problem: str | None = None
    """Why all or part of it is not understood. The parts that are still count."""


class Queue(Protocol):
    """A queue of notifications, which may repeat and reorder them.

    Every call may raise TransientError.
    """

    service: str
    """The service's name in the metrics."""
    most_entries: int
    """How many messages one call takes."""
    is_fifo: bool
    """Whether a message that is held keeps back those behind it."""

    def visibility_seconds(self) -> int:
        """Returns for how long the queue's owner wants a received message hidden."""

    def receive(self, wait_seconds: int, hide_seconds: int, most: int = ...) -> list[Message]:
        """Takes messages, and hides them. An empty reply does not prove that the queue is empty."""

    def extend(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        """Hides messages for so long from now; 0 gives one back. Returns failures by position."""

    def ack(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        """Deletes messages. Returns the failures by position."""

    def depth(self) -> Depth | None:
        """Returns the counts of messages, or None if the service does not count."""

    def parse(self, body: str) -> Notification:
        """Reads a message's body. What it cannot understand becomes the `problem`."""
