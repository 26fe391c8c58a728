"""The queue on AWS: SQS."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.notifications import parse_notification
from icefeed.config.queue_url import QueueUrl
from icefeed.discovery.queue.queue import Depth, EntryFailure, Message
from icefeed.errors import AccessDenied, ConfigError, IcefeedError

MISSING_QUEUE_CODES = ("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist")

_DEPTH_ATTRIBUTES = [
    f"ApproximateNumberOfMessages{state}" for state in ("", "NotVisible", "Delayed")
]


class Sqs:
    """The `Queue` of S3's notifications."""

    service = "sqs"
    most_entries = 10
    parse = staticmethod(parse_notification)

    def __init__(self, url: QueueUrl, access: AwsAccess) -> None:
        if url.is_placeholder:
            raise ConfigError.at(
                "source.queue.URL",
                f"{url.text} still holds a placeholder. Put in the account's "
                "number and the queue's name, or run `icefeed aws setup`.",
            )
        self.url = url
        self.is_fifo = url.name.endswith(".fifo")
        self._call = partial(aws.call, "sqs", access)

    def attributes(self, *names: str) -> dict[str, str]:
        with self._calling("look at", "sqs:GetQueueAttributes"):
            reply = self._call("GetQueueAttributes", QueueUrl=self.url.text, AttributeNames=names)
        return dict(reply.get("Attributes", {}))

    def visibility_seconds(self) -> int:
        return int(self.attributes("VisibilityTimeout")["VisibilityTimeout"])

    def depth(self) -> Depth:
        counts = self.attributes(*_DEPTH_ATTRIBUTES)
        return Depth(*(int(counts.get(name, 0)) for name in _DEPTH_ATTRIBUTES))

    def receive(
        self, wait_seconds: int, hide_seconds: int, most: int = most_entries
    ) -> list[Message]:
        with self._calling("receive from", "sqs:ReceiveMessage"):
            reply = self._call(
                "ReceiveMessage",
                QueueUrl=self.url.text,
                MaxNumberOfMessages=most,
                WaitTimeSeconds=wait_seconds,
                VisibilityTimeout=hide_seconds,
                MessageSystemAttributeNames=["SentTimestamp"],
            )
        return [_message(received) for received in reply.get("Messages", ())]

    def ack(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        entries = [{"ReceiptHandle": handle} for handle in handles]
        return self._batch("delete from", "sqs:DeleteMessage", "DeleteMessageBatch", entries)

    def extend(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        entries = [
            {"ReceiptHandle": handle, "VisibilityTimeout": seconds}
            for handle, seconds in seconds_by_handle
        ]
        return self._batch(
            "change the visibility of messages in",
            "sqs:ChangeMessageVisibility",
            "ChangeMessageVisibilityBatch",
            entries,
        )

    def _batch(
        self, verb: str, permission: str, operation: str, entries: Sequence[dict[str, Any]]
    ) -> dict[int, EntryFailure]:
        """Makes one call for all the entries, and returns its failures by position."""
        numbered = [entry | {"Id": str(position)} for position, entry in enumerate(entries)]
        with self._calling(verb, permission):
            reply = self._call(operation, QueueUrl=self.url.text, Entries=numbered)
        failed = reply.get("Failed", ())
        if any(aws.AwsError(entry["Code"]).is_denial for entry in failed):
            raise AccessDenied(
                f"Cannot {verb} {self.url.text}: access is denied. Grant {permission}."
            )
        return {
            int(entry["Id"]): EntryFailure(entry["Code"], is_transient=not entry["SenderFault"])
            for entry in failed
        }

    def _calling(self, verb: str, permission: str) -> AbstractContextManager[None]:
        attempt = f"{verb} {self.url.text}"

        def explain(refusal: aws.AwsError) -> IcefeedError | None:
            if refusal.code in MISSING_QUEUE_CODES:
                return IcefeedError(
                    f"Cannot {attempt}: the queue does not exist, or this job may not see it. "
                    "Check the URL and source.queue.region, or run `icefeed aws setup`."
                )
            if refusal.code.lower().startswith("kms"):
                return AccessDenied(
                    f"Cannot {attempt}: SQS answered {refusal.code}. Grant kms:Decrypt on the "
                    "queue's key, and check that the key is enabled."
                )
            return None

        return aws.translating_errors(attempt, permission, explain)


def _message(received: dict[str, Any]) -> Message:
    sent_millis = received.get("Attributes", {}).get("SentTimestamp") or time.time() * 1000
    return Message(
        received["MessageId"],
        received["ReceiptHandle"],
        received.get("Body", ""),
        int(sent_millis) * 1000,
    )
