"""The queue on Azure: a Storage Queue. It has no long poll, and changes one message a call."""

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
from icefeed.clouds.azure.clients import client_options, error_code, translating_errors
from icefeed.clouds.azure.notifications import parse_notification
from icefeed.clouds.calls import Call
from icefeed.discovery.queue.queue import Depth, EntryFailure, Message
from icefeed.schema.times import datetime_to_micros

HIDING_SECONDS = 30

_POLL_SECONDS = 1
_ROLE = "the role Storage Queue Data Contributor"


@dataclass
class _HeldMessage:
    """A message that has been received, and not yet deleted."""

    receipt: str
    """Its pop receipt. Each extension gives a new one, and only the latest can delete."""
    hidden_until: float
    lock: threading.Lock = field(default_factory=threading.Lock)


class StorageQueue:
    """The `Queue` of Event Grid's notifications. A message's id is its handle."""

    service = "azure"
    most_entries = 32
    is_fifo = False
    parse = staticmethod(parse_notification)

    def __init__(self, url: str, access: AzureAccess) -> None:
        self._url = url
        self._access = access
        self._held: dict[str, _HeldMessage] = {}

    def visibility_seconds(self) -> int:
        """Returns a constant, since the queue has no such setting."""
        return HIDING_SECONDS

    def depth(self) -> Depth:
        """Splits the service's one count into what this process hides, and the rest."""
        with self._calling("look at"):
            total = self._client.get_queue_properties().approximate_message_count
        now = time.monotonic()
        hidden = sum(message.hidden_until > now for message in self._held.copy().values())
        hidden = min(hidden, total)
        return Depth(visible=total - hidden, hidden=hidden, delayed=0)

    def receive(
        self, wait_seconds: int, hide_seconds: int, most: int = most_entries
    ) -> list[Message]:
        with self._calling("receive from"):
            pages = self._client.receive_messages(
                messages_per_page=most, visibility_timeout=max(hide_seconds, 1)
            )
            received = list(next(pages.by_page(), ()))
        if not received:
            time.sleep(min(wait_seconds, _POLL_SECONDS))
        for message in received:
            hidden_until = time.monotonic() + hide_seconds
            self._held[message.id] = _HeldMessage(message.pop_receipt, hidden_until)
        return [
            Message(
                message.id,
                message.id,
                message.content or "",
                datetime_to_micros(message.inserted_on),
            )
            for message in received
        ]

    def ack(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        return self._change_each("delete from", [(handle, None) for handle in handles])

    def extend(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        return self._change_each("hold messages of", seconds_by_handle)

    def _change_each(
        self, verb: str, entries: Sequence[tuple[str, int | None]]
    ) -> dict[int, EntryFailure]:
        failures = {}
        for position, (handle, seconds) in enumerate(entries):
            with self._calling(verb):
                try:
                    self._hide_or_delete(handle, seconds)
                except HttpResponseError as error:
                    if error.status_code not in (400, 404) or error_code(error) == "QueueNotFound":
                        raise
                    failures[position] = EntryFailure(error_code(error), is_transient=False)
        return failures

    def _hide_or_delete(self, handle: str, seconds: int | None) -> None:
        """Hides the message for so many seconds or, given None, deletes it."""
        held = self._held.get(handle)
        if not held:  # An earlier try has deleted it.
            return
        with held.lock:
            if seconds is None:
                self._client.delete_message(handle, held.receipt)
                self._held.pop(handle, None)
            elif handle in self._held:
                reply = self._client.update_message(
                    handle, held.receipt, visibility_timeout=seconds
                )
                held.receipt = reply.pop_receipt
                held.hidden_until = time.monotonic() + seconds

    @cached_property
    def _client(self) -> Any:
        service, _, name = self._url.rpartition("/")
        parts = urlsplit(service)
        # An emulator has the account in its path, and Azure has it in the host.
        account = parts.path.strip("/") or parts.netloc.partition(".")[0]
        return QueueClient(service, name, **client_options(self._access, account))

    def _calling(self, verb: str) -> AbstractContextManager[None]:
        return translating_errors(Call(self.service, verb, self._url, _ROLE, on="queue"))
