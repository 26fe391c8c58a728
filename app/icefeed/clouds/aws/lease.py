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
from icefeed.storage.files import bucket_and_key

LAPSE_SECONDS = 60.0
"""After so long without a renewal, another may take it."""

_RENEWALS_A_LAPSE = 6
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict")
_PERMISSIONS = "s3:GetObject, PutObject and ListBucket, to Python's keys too (see the AWS page)"


class Held(IcefeedError):
    """Another process has it."""

    def __init__(self, holder: str, etag: str) -> None:
        super().__init__(holder)
        self.etag = etag
        """It changes with each renewal."""


class _Missing(IcefeedError):
    pass


class Lease:
    """Its age is told by S3's own clock, so the holders' clocks need not agree."""

    def __init__(self, url: str, access: AwsAccess) -> None:
        self._url = url
        self._access = access
        self._own = {
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "id": uuid.uuid4().hex,
        }
        self._lock = threading.Lock()
        self._renewed_at = 0.0
        self._released = threading.Event()
        self._renewing: threading.Thread | None = None

    def hold(self) -> None:
        """Returns only if this process has it for a good while yet. Raises Held."""
        with self._lock:
            if time.time() - self._renewed_at > LAPSE_SECONDS / 3:
                self._renew(self._own)
            if self._renewing is None:
                self._renewing = threading.Thread(target=self._keep, daemon=True)
                self._renewing.start()

    def release(self) -> None:
        self._released.set()
        if self._renewing:
            self._renewing.join()
            try:
                self._renew({})
            except IcefeedError as error:
                log.info("The lease %s is left to lapse: %s", self._url, error)

    def _keep(self) -> None:
        while not self._released.wait(LAPSE_SECONDS / _RENEWALS_A_LAPSE):
            try:
                with self._lock:
                    self._renew(self._own)
            except IcefeedError as error:
                log.debug("The lease was not renewed; the next commit will say why: %s", error)

    def _renew(self, content: dict[str, str]) -> None:
        """It is read each time, since the reply to a renewal may have been lost."""
        began = time.time()
        try:
            reply = self._call("GetObject")
        except _Missing:
            condition = {"IfNoneMatch": "*"}
        else:
            found, condition = json.loads(reply["Body"]), {"IfMatch": reply["ETag"]}
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            is_fresh = (now - reply["LastModified"]).total_seconds() <= LAPSE_SECONDS
            if found.get("id") not in (None, self._own["id"]) and is_fresh:
                self._renewed_at = 0
                raise Held(found["holder"], reply["ETag"])
        body = json.dumps(content | {"renewal": uuid.uuid4().hex})
        self._call("PutObject", Body=body, **condition, **dict(self._access.upload_arguments))
        self._renewed_at = began

    def _call(self, operation: str, **arguments: Any) -> Any:
        def explain(refusal: aws.AwsError) -> IcefeedError | None:
            if refusal.code == "NoSuchKey" and operation == "GetObject":
                return _Missing()
            lost = refusal.code in (*_LOST_RACE, "NoSuchKey")
            return TransientError(f"{self._url} has just changed.", "s3") if lost else None

        bucket, key = bucket_and_key(self._url)
        with aws.translated(f"use the lease {self._url}", _PERMISSIONS, explain):
            reply = aws.call("s3", self._access, operation, Bucket=bucket, Key=key, **arguments)
            return reply | ({"Body": reply["Body"].read()} if "Body" in reply else {})
