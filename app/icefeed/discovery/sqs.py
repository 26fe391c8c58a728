"""One SQS queue, a call at a time."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from icefeed.config.queue_url import QueueUrl
from icefeed.errors import AccessDenied, ConfigError, IcefeedError
from icefeed.storage import aws
from icefeed.storage.access import AwsAccess
from icefeed.storage.lean import LeanClient

MOST_ENTRIES = 10
MISSING_QUEUE_CODES = ("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist")

_COUNTS = [f"ApproximateNumberOfMessages{state}" for state in ("", "NotVisible", "Delayed")]


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    handle: str
    """Of this delivery. Deleting with an older one may succeed and delete nothing."""
    body: str
    sent_micros: int


@dataclass(frozen=True)
class Depth:
    """SQS's counts may lag by a minute."""

    visible: int
    hidden: int
    delayed: int

    @property
    def total(self) -> int:
        return self.visible + self.hidden + self.delayed


@dataclass(frozen=True)
class EntryFailure:
    code: str
    is_passing: bool


class Sqs:
    def __init__(self, url: QueueUrl, access: AwsAccess) -> None:
        if url.is_placeholder:
            raise ConfigError(
                f"source.queue.URL: {url.text} still holds a placeholder. Put in the account's "
                "number and the queue's name, or run `icefeed aws setup`."
            )
        self.url = url
        self._client = LeanClient("sqs", access)

    def attributes(self, *names: str) -> dict[str, str]:
        with self._calling("look at", "sqs:GetQueueAttributes"):
            reply = self._client.call(
                "GetQueueAttributes", QueueUrl=self.url.text, AttributeNames=names
            )
        return dict(reply.get("Attributes", {}))

    def depth(self) -> Depth:
        counts = self.attributes(*_COUNTS)
        return Depth(*(int(counts.get(name, 0)) for name in _COUNTS))

    def receive(
        self, wait_seconds: int, hide_seconds: int, most: int = MOST_ENTRIES
    ) -> list[Message]:
        """No message does not prove that the queue is empty."""
        with self._calling("receive from", "sqs:ReceiveMessage"):
            reply = self._client.call(
                "ReceiveMessage",
                QueueUrl=self.url.text,
                MaxNumberOfMessages=most,
                WaitTimeSeconds=wait_seconds,
                VisibilityTimeout=hide_seconds,
                MessageSystemAttributeNames=["SentTimestamp"],
            )
        return [_message(found) for found in reply.get("Messages", ())]

    def delete(self, handles: Sequence[str]) -> dict[int, EntryFailure]:
        """Returns the entries that failed, by position."""
        entries = [{"ReceiptHandle": handle} for handle in handles]
        return self._batch("delete from", "sqs:DeleteMessage", "DeleteMessageBatch", entries)

    def hide(self, seconds_by_handle: Sequence[tuple[str, int]]) -> dict[int, EntryFailure]:
        """Counted from now; 0 gives a message back."""
        entries = [{"ReceiptHandle": h, "VisibilityTimeout": s} for h, s in seconds_by_handle]
        return self._batch(
            "change the visibility of messages in",
            "sqs:ChangeMessageVisibility",
            "ChangeMessageVisibilityBatch",
            entries,
        )

    def _batch(
        self, verb: str, permission: str, operation: str, entries: Sequence[dict[str, Any]]
    ) -> dict[int, EntryFailure]:
        numbered = [entry | {"Id": str(position)} for position, entry in enumerate(entries)]
        with self._calling(verb, permission):
            reply = self._client.call(operation, QueueUrl=self.url.text, Entries=numbered)
        failed = reply.get("Failed", ())
        if any(aws.Refusal(entry["Code"]).is_denial for entry in failed):
            raise AccessDenied(
                f"Cannot {verb} {self.url.text}: access is denied. Grant {permission}."
            )
        return {int(e["Id"]): EntryFailure(e["Code"], not e["SenderFault"]) for e in failed}

    def _calling(self, verb: str, permission: str) -> AbstractContextManager[None]:
        attempt = f"{verb} {self.url.text}"

        def explain(refusal: aws.Refusal) -> IcefeedError | None:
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

        return aws.translated(attempt, permission, explain)


def _message(found: dict[str, Any]) -> Message:
    sent_millis = found.get("Attributes", {}).get("SentTimestamp") or time.time() * 1000
    return Message(
        found["MessageId"], found["ReceiptHandle"], found.get("Body", ""), int(sent_millis) * 1000
    )
