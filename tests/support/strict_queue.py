"""A stand-in for SQS that has the limits which moto hides, and can misbehave as SQS may."""

import heapq
import json
import re
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass

from tests.support.servers import Server

TWELVE_HOURS = 12 * 3600


@dataclass
class Stored:
    id: str
    body: str
    sent_at: float
    visible_at: float
    received_at: float = 0
    deliveries: int = 0


class Refused(Exception):
    pass


class StrictQueue(Server):
    def __init__(self, port=0, latency_seconds=0):
        self.messages = {}
        self.attributes = {"VisibilityTimeout": "30"}
        self.calls = Counter()
        self.violations = []
        self.most_in_flight = 0
        self.most_at_once = Counter()
        self.first_call_at = self.last_delete_at = None
        self.skew_seconds = 0
        """Added to the clock, to let time pass."""
        self.false_empties = 0
        self.failing_entries = 0
        self.is_down = False
        self.denied = set()
        self._latency_seconds = latency_seconds
        self._changed = threading.Condition()
        self._by_time = []
        self._in_flight = set()
        self._open_calls = Counter()
        super().__init__(port)
        self.url = f"{self.endpoint}/123456789012/strict"

    def now(self):
        return time.time() + self.skew_seconds

    def send(self, *bodies, delay_seconds=0):
        with self._changed:
            for body in bodies:
                message = Stored(uuid.uuid4().hex, body, self.now(), 0)
                self.messages[message.id] = message
                self._show_at(message, self.now() + delay_seconds)

    def visible(self):
        return [m for m in list(self.messages.values()) if m.visible_at <= self.now()]

    def lapse_all(self):
        with self._changed:
            for message in self.messages.values():
                self._show_at(message, self.now())

    def answer(self, request):
        operation = request.headers["X-Amz-Target"].rpartition(".")[2]
        if self.is_down:
            return None
        with self._changed:
            self.first_call_at = self.first_call_at or self.now()
            self.calls[operation] += 1
            self._open_calls[operation] += 1
            self.most_at_once |= self._open_calls
        time.sleep(self._latency_seconds)
        try:
            with self._changed:
                try:
                    if operation in self.denied:
                        raise Refused("AccessDenied")
                    reply = getattr(self, operation)(**json.loads(request.body))
                finally:
                    self._open_calls[operation] -= 1
        except Refused as refusal:
            error = json.dumps({"__type": f"com.amazonaws.sqs#{refusal}", "message": ""})
            return 400, {"x-amzn-query-error": f"{refusal};Sender"}, error.encode()
        return 200, {"Content-Type": "application/x-amz-json-1.0"}, json.dumps(reply).encode()

    def GetQueueAttributes(self, QueueUrl, AttributeNames):
        hidden = [m for m in self.messages.values() if m.visible_at > self.now()]
        in_flight = sum(message.deliveries > 0 for message in hidden)
        counts = {
            "": len(self.messages) - len(hidden),
            "NotVisible": in_flight,
            "Delayed": len(hidden) - in_flight,
        }
        found = {f"ApproximateNumberOfMessages{name}": str(n) for name, n in counts.items()}
        return {"Attributes": self.attributes | found}

    def ReceiveMessage(self, MaxNumberOfMessages, WaitTimeSeconds, VisibilityTimeout, **_):
        self._demand(1 <= MaxNumberOfMessages <= 10 and 0 <= WaitTimeSeconds <= 20, "Invalid")
        if self.false_empties:
            self.false_empties -= 1
            return {}
        deadline = time.monotonic() + WaitTimeSeconds
        while not (found := self._take(MaxNumberOfMessages, VisibilityTimeout)):
            if time.monotonic() >= deadline:
                return {}
            self._changed.wait(0.05)
        return {"Messages": found}

    def DeleteMessageBatch(self, QueueUrl, Entries):
        def delete(message, is_latest, _entry):
            if message and is_latest:  # An older handle succeeds and deletes nothing.
                del self.messages[message.id]
                self.last_delete_at = self.now()
                self._in_flight.discard(message.id)

        return self._batch(Entries, delete)

    def ChangeMessageVisibilityBatch(self, QueueUrl, Entries):
        def change(message, is_latest, entry):
            if not (message and is_latest) or message.visible_at <= self.now():
                raise Refused("MessageNotInflight")
            until = self.now() + entry["VisibilityTimeout"]
            self._demand(until <= message.received_at + TWELVE_HOURS, "InvalidParameterValue")
            self._show_at(message, until)

        return self._batch(Entries, change)

    def _take(self, most, hide_seconds):
        found, now = [], self.now()
        while self._by_time and self._by_time[0][0] <= now and len(found) < most:
            at, message_id = heapq.heappop(self._by_time)
            if (message := self.messages.get(message_id)) and message.visible_at == at:
                found.append(message)
        for message in found:
            message.deliveries += 1
            message.received_at = now
            self._show_at(message, now + hide_seconds)
            self._in_flight.add(message.id)
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        return [
            {
                "MessageId": message.id,
                "ReceiptHandle": f"{message.id}#{message.deliveries}",
                "Body": message.body,
                "Attributes": {"SentTimestamp": str(int(message.sent_at * 1000))},
            }
            for message in found
        ]

    def _show_at(self, message, moment):
        message.visible_at = moment
        heapq.heappush(self._by_time, (moment, message.id))

    def _batch(self, entries, act):
        ids = [entry["Id"] for entry in entries]
        self._demand(1 <= len(ids) <= 10, "TooManyEntriesInBatchRequest")
        self._demand(len(set(ids)) == len(ids), "BatchEntryIdsNotDistinct")
        self._demand(all(re.fullmatch(r"[\w-]{1,80}", id_) for id_ in ids), "InvalidBatchEntryId")
        reply = {"Successful": [], "Failed": []}
        for entry in entries:
            message_id, _, delivery = entry["ReceiptHandle"].partition("#")
            message = self.messages.get(message_id)
            try:
                if not delivery:
                    raise Refused("ReceiptHandleIsInvalid")
                if self.failing_entries:
                    self.failing_entries -= 1
                    raise Refused("InternalError")
                act(message, message and message.deliveries == int(delivery), entry)
            except Refused as refusal:
                failure = {"Code": str(refusal), "SenderFault": str(refusal) != "InternalError"}
                reply["Failed"].append({"Id": entry["Id"], **failure})
            else:
                reply["Successful"].append({"Id": entry["Id"]})
        return reply

    def _demand(self, holds, code):
        if not holds:
            self.violations.append(code)
            raise Refused(code)
