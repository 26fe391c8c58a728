"""A lease: an object on S3 that names its one holder, and is replaced only on conditions."""

import json
import os
import socket
import threading
import time
import uuid
from email.utils import parsedate_to_datetime
from typing import Any

from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws.access import AwsAccess
from icefeed.errors import IcefeedError, TransientError
from icefeed.logs import log

LAPSE_SECONDS = 60.0
"""After so long without a renewal, another process may take the lease."""

_RENEWALS_PER_LAPSE = 6
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")
_PERMISSIONS = "s3:GetObject, PutObject and ListBucket, to Python's keys too (see the AWS page)"


class LeaseHeld(IcefeedError):
    """Another process holds the lease. The error's text names that process."""

    def __init__(self, holder: str, etag: str) -> None:
        super().__init__(holder)
        self.etag = etag
        """The lease's ETag, which changes with each renewal."""


class _Missing(IcefeedError):
    """The lease's object does not exist yet."""


class Lease:
    """One process's hold on a lease, which a thread renews until it is released.

    A lease's age is told by S3's own clock, so the holders' clocks need not agree.
    """

    def __init__(self, url: str, access: AwsAccess) -> None:
        self._url = url
        self._access = access
        self._holder = {
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "id": uuid.uuid4().hex,
        }
        self._lock = threading.Lock()
        self._renewed_at = 0.0
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def hold(self) -> None:
        """Takes the lease, or makes sure that this process has it for a good while yet.

        Raises LeaseHeld if another process has it.
        """
        with self._lock:
            if time.time() - self._renewed_at > LAPSE_SECONDS / 3:
                self._write(self._holder)
            if self._renewer is None:
                self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
                self._renewer.start()

    def release(self) -> None:
        """Stops renewing, and writes a lease without a holder, which anyone may take at once."""
        self._released.set()
        if self._renewer:
            self._renewer.join()
            try:
                self._write({})
            except IcefeedError as error:
                log.info("The lease %s is left to lapse: %s", self._url, error)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LAPSE_SECONDS / _RENEWALS_PER_LAPSE):
            try:
                with self._lock:
                    self._write(self._holder)
            except IcefeedError as error:
                log.debug("The lease was not renewed; the next commit will say why: %s", error)

    def _write(self, content: dict[str, str]) -> None:
        """Writes the lease with this content, unless another process holds it.

        The lease is read first each time, since the reply to a renewal may have been lost.
        """
        began = time.time()
        try:
            reply = self._call("GetObject")
        except _Missing:
            condition = {"IfNoneMatch": "*"}
        else:
            current = json.loads(reply["Body"])
            condition = {"IfMatch": reply["ETag"]}
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            is_fresh = (now - reply["LastModified"]).total_seconds() <= LAPSE_SECONDS
            if current.get("id") not in (None, self._holder["id"]) and is_fresh:
                self._renewed_at = 0
                raise LeaseHeld(current["holder"], reply["ETag"])
        body = json.dumps(content | {"renewal": uuid.uuid4().hex})
        self._call("PutObject", Body=body, **condition, **dict(self._access.upload_arguments))
        self._renewed_at = began

    def _call(self, operation: str, **arguments: Any) -> Any:
        def explain(refusal: aws.AwsError) -> IcefeedError | None:
            if refusal.code == "NoSuchKey" and operation == "GetObject":
                return _Missing()
            has_lost_race = refusal.code in (*_LOST_RACE, "NoSuchKey")
            return TransientError(f"{self._url} has just changed.", "s3") if has_lost_race else None

        with aws.translating_errors(f"use the lease {self._url}", _PERMISSIONS, explain):
            reply = aws.call("s3", self._access, operation, **aws.object_at(self._url), **arguments)
            if "Body" in reply:  # Read here, where a broken connection is translated too.
                reply["Body"] = reply["Body"].read()
            return reply
