"""One Storage Queue of Azure. It has no long poll, and takes one message in a call."""

import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from azure.core.exceptions import HttpResponseError
from azure.storage.queue import QueueClient

from icefeed.clouds.azure.access import AzureAccess
from icefeed.clouds.azure.clients import client_options, code_of, translated
from icefeed.clouds.azure.notifications import parse_notification
from icefeed.clouds.calls import Call
from icefeed.discovery.queue.queue import Depth, EntryFailure, Message
from icefeed.schema.text import micros_of

HIDING_SECONDS = 30

_POLL_SECONDS = 1
_ROLE = "the role Storage Queue Data Contributor"


@dataclass
class _Delivery:
    receipt: str
    """Each extension gives a new one, and only the latest deletes."""
    hidden_until: float
    lock: threading.Lock = field(default_factory=threading.Lock)


class StorageQueue:
    """The queue of Event Grid's notifications. A message's id is its handle."""

    service = "azure"
    most_entries = 32
    is_fifo = False
    parse = staticmethod(parse_notification)

    def __init__(self, url: str, access: AzureAccess) -> None:
        self._url = url
        self._access = access
        self._held: dict[str, _Delivery] = {}

    def visibility_seconds(self) -> int:
        """The queue has no such setting."""
        return HIDING_SECONDS

    def depth(self) -> Depth:
        """The service counts all in one."""
        with self._calling("look at"):
            total = self._client.get_queue_properties().approximate_message_count
        now = time.monotonic()
        hidden = min(sum(one.hidden_until > now for one in self._held.copy().values()), total)
        return Depth(total - hidden, hidden, 0)

    def receive(
        self, wait_seconds: int, hide_seconds: int, most: int = most_entries
    ) -> list[Message]:
        with self._calling("receive from"):
            pages = self._client.receive_messages(
                messages_per_page=most, visibility_timeout=max(hide_seconds, 1)
            )
            found = list(next(pages.by_page(), ()))
        if not found:
            time.sleep(min(wait_seconds, _POLL_SECONDS))
        for one in found:
            self._held[one.id] = _Delivery(one.pop_receipt, time.monotonic() + hide_seconds)
        return [
            Message(one.id, one.id, one.content or "", micros_of(one.inserted_on)) for one in found
        ]

    def ack(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        return self._each("delete from", [(handle, None) for handle in handles])

    def extend(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        return self._each("hold messages of", seconds_by_handle)

    def _each(
        self, verb: str, entries: Sequence[tuple[str, int | None]]
    ) -> dict[int, EntryFailure]:
        failures = {}
        for position, (handle, seconds) in enumerate(entries):
            with self._calling(verb):
                try:
                    self._change(handle, seconds)
                except HttpResponseError as error:
                    if error.status_code not in (400, 404) or code_of(error) == "QueueNotFound":
                        raise
                    failures[position] = EntryFailure(code_of(error), False)
        return failures

    def _change(self, handle: str, seconds: int | None) -> None:
        """Without `seconds`, it is deleted, unless an earlier try has done that."""
        if held := self._held.get(handle):
            with held.lock:
                if seconds is None:
                    self._client.delete_message(handle, held.receipt)
                    self._held.pop(handle, None)
                elif handle in self._held:
                    reply = self._client.update_message(
                        handle, held.receipt, visibility_timeout=seconds
                    )
                    held.receipt, held.hidden_until = reply.pop_receipt, time.monotonic() + seconds

    @cached_property
    def _client(self) -> Any:
        service, _, name = self._url.rpartition("/")
        parts = urlsplit(service)
        account = parts.path.strip("/") or parts.netloc.partition(".")[0]
        return QueueClient(service, name, **client_options(self._access, account))

    def _calling(self, verb: str) -> AbstractContextManager[None]:
        return translated(Call(self.service, verb, self._url, _ROLE, "queue"))
