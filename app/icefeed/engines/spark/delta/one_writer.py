"""Keeps a second writer off a Delta table on S3, where it could overwrite the first's commits."""

import threading
from collections import Counter
from collections.abc import Mapping

from icefeed.clouds.aws import lease
from icefeed.clouds.aws.access import from_s3a_with_encryption, s3a_options
from icefeed.clouds.aws.lease import Lease, LeaseHeld
from icefeed.errors import ConfigError, IcefeedError
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.storage.files import bucket_and_key, canonical, is_s3

LEASE_NAME = "_icefeed_writer"
"""The lease's file in the table's folder. VACUUM spares a name that starts with an underscore."""

_POLLS_PER_LAPSE = 30
# Within one JVM Delta keeps writers apart itself, so a process's feeds share a lease.
_leases: dict[str, Lease] = {}
_lease_users = Counter[str]()
_leases_lock = threading.Lock()


def allows_one_writer(folder: str, spark_conf: Mapping[str, str]) -> bool:
    """Whether a Delta table in this folder is safe with only one writer at a time.

    That is so on S3 with the default log store, which locks only within one JVM.
    """
    scheme = folder.partition("://")[0].lower()
    keys = (f"spark.delta.logStore.{scheme}.impl", "spark.delta.logStore.class")
    store = next((spark_conf[key] for key in keys if key in spark_conf), "")
    return is_s3(folder) and (not store or store.endswith("S3SingleDriverLogStore"))


class WriterGuard:
    """Holds the writer's lease of a feed's destination, if that table allows only one writer.

    The lease in the destination's folder covers its side tables too.
    """

    def __init__(self, table: str, conf: Mapping[str, str], retry: Retry, waits: bool) -> None:
        """`waits` says whether to wait for the lease of a holder that shows no sign of life."""
        self._table = table
        self._conf = conf
        self._retry = retry
        self._waits = waits
        self._url: str | None = None

    def on_table_opened(self, table: str, folder: str) -> None:
        """Takes the lease if this is the destination. The catalog calls it for each table it opens.

        It cannot be taken sooner, since Delta creates no table in a folder that holds a file.
        """
        if table != self._table or not allows_one_writer(folder, self._conf):
            return
        url = f"{canonical(folder).rstrip('/')}/{LEASE_NAME}"
        with _leases_lock:
            if self._url is None:
                self._url = url
                _lease_users[url] += 1
                access = from_s3a_with_encryption(s3a_options(self._conf, bucket_and_key(url)[0]))
                _leases.setdefault(url, Lease(url, access))
        self._take_lease(_leases[self._url])

    def _take_lease(self, own_lease: Lease) -> None:
        """Takes the lease once its holder has let it lapse. Raises if the holder renews it."""
        first: LeaseHeld | None = None
        while True:
            try:
                own_lease.hold()
                return
            except LeaseHeld as held:
                if not self._waits or (first and first.etag != held.etag):
                    raise ConfigError(self._refusal(held)) from None
                if first is None:
                    log.info("Waiting up to a minute to see whether %s still writes.", held)
                first = held
            self._retry.rest(lease.LAPSE_SECONDS / _POLLS_PER_LAPSE)

    def check(self) -> None:
        """Raises if another driver has taken the lease over. It is called before each commit."""
        try:
            if self._url:
                _leases[self._url].hold()
        except LeaseHeld as held:
            raise IcefeedError(
                f"While this driver was frozen or cut off, {held} has taken over {self._table}. "
                "Nothing is lost. Run only one of the two."
            ) from None

    def close(self) -> None:
        """Releases the lease, unless another feed of this process still uses it."""
        with _leases_lock:
            url = self._url
            self._url = None
            if url:
                _lease_users[url] -= 1
                if not _lease_users[url]:
                    _leases.pop(url).release()

    def _refusal(self, held: LeaseHeld) -> str:
        killed = "" if self._waits else " If it was killed, wait a minute or add --job-stopped."
        return (
            f"{self._table} is a Delta table on S3, where two writers can overwrite each other's "
            f"commits, and {held} is writing to it. Stop that, or set "
            f"spark.delta.logStore.s3a.impl to a log store for several writers.{killed}"
        )
