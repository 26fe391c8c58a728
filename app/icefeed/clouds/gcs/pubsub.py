"""The queue on Google Cloud: a subscription of Pub/Sub."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.api_core.exceptions import DeadlineExceeded, InvalidArgument
from google.pubsub_v1 import SubscriberClient
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from icefeed.clouds.calls import Call
from icefeed.clouds.gcs.access import GcsAccess
from icefeed.clouds.gcs.clients import load_credentials, translating_errors
from icefeed.clouds.gcs.notifications import parse_notification
from icefeed.discovery.queue.queue import EntryFailure, Message
from icefeed.errors import AccessDenied
from icefeed.schema.times import datetime_to_micros

_LONGEST_HIDING_SECONDS = 30
_SHORTEST_PULL_SECONDS = 2
_CALL_SECONDS = 30


class PubSub:
    """The `Queue` of GCS's notifications."""

    service = "pubsub"
    most_entries = 100
    is_fifo = False
    parse = staticmethod(parse_notification)

    def __init__(self, subscription: str, access: GcsAccess) -> None:
        self._subscription = subscription
        self._access = access

    def visibility_seconds(self) -> int:
        with suppress(AccessDenied), self._calling("look at"):  # A mere subscriber may not.
            seconds = self._call("get_subscription").ack_deadline_seconds
            return min(int(seconds), _LONGEST_HIDING_SECONDS)
        return _LONGEST_HIDING_SECONDS

    def depth(self) -> None:
        """Returns None: only Cloud Monitoring counts the messages, and minutes late."""

    def receive(
        self, wait_seconds: int, hide_seconds: int, most: int = most_entries
    ) -> list[Message]:
        pulled = []
        # A pull that finds nothing ends with DeadlineExceeded.
        with self._calling("receive from"), suppress(DeadlineExceeded):
            wait = max(wait_seconds, _SHORTEST_PULL_SECONDS)
            pulled = self._call("pull", wait, max_messages=most).received_messages
        self.extend([(received.ack_id, hide_seconds) for received in pulled])
        return [_message(received.ack_id, received.message) for received in pulled]

    def ack(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        return self._batch("delete from", "acknowledge", dict(enumerate(handles)))

    def extend(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        by_seconds: dict[int, dict[int, str]] = defaultdict(dict)
        for position, (handle, seconds) in enumerate(seconds_by_handle):
            by_seconds[seconds][position] = handle
        failures: dict[int, EntryFailure] = {}
        for seconds, handles in by_seconds.items():
            failures |= self._batch(
                "hold messages of", "modify_ack_deadline", handles, ack_deadline_seconds=seconds
            )
        return failures

    def _batch(
        self, verb: str, method: str, handles: dict[int, str], **request: int
    ) -> dict[int, EntryFailure]:
        """Makes one call for these handles, which come by position, as its failures do."""
        with self._calling(verb):
            try:
                self._call(method, ack_ids=list(handles.values()), **request)
            except InvalidArgument:  # With exactly-once delivery, of a handle that has lapsed.
                return dict.fromkeys(handles, EntryFailure("INVALID_ARGUMENT", is_transient=False))
        return {}

    def _call(self, method: str, seconds: int = _CALL_SECONDS, **request: Any) -> Any:
        request["subscription"] = self._subscription
        return getattr(self._client, method)(request, retry=None, timeout=seconds)

    @cached_property
    def _client(self) -> Any:
        access = self._access
        address = urlsplit(access.endpoint).netloc if access.endpoint else None
        emulator = address if access.is_anonymous else os.environ.get("PUBSUB_EMULATOR_HOST")
        if emulator:
            channel = grpc.insecure_channel(emulator)
            return SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))
        options = {"api_endpoint": address}
        return SubscriberClient(credentials=load_credentials(access), client_options=options)

    def _calling(self, verb: str) -> AbstractContextManager[None]:
        call = Call(self.service, verb, self._subscription, "roles/pubsub.subscriber", on="queue")
        return translating_errors(call, self._access)


def _message(handle: str, message: Any) -> Message:
    content = {
        "attributes": dict(message.attributes),
        "data": message.data.decode(errors="replace"),
    }
    body = json.dumps(content, sort_keys=True)
    return Message(message.message_id, handle, body, datetime_to_micros(message.publish_time))
