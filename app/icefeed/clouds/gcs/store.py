"""The store for Google Cloud Storage. An object's generation stands for its ETag."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from google.api_core.exceptions import PreconditionFailed
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client
from google.cloud.storage.retry import DEFAULT_RETRY

from icefeed.clouds.calls import Call, Resource, pooled
from icefeed.clouds.gcs.access import GcsAccess
from icefeed.clouds.gcs.clients import load_credentials, translating_errors
from icefeed.clouds.ranged import RangedStore
from icefeed.errors import FileGone, FileOverwritten
from icefeed.schema.times import datetime_to_micros
from icefeed.storage.files import SourceFile, bucket_and_key

RETRY = DEFAULT_RETRY.with_timeout(20)

_READER_ROLE = "roles/storage.objectViewer"
_WRITER_ROLE = "roles/storage.objectUser"
_LISTED_FIELDS = "items(name,size,generation,timeCreated),prefixes,nextPageToken"


@lru_cache(maxsize=16)
def _client(access: GcsAccess) -> Any:
    is_emulated = not access.endpoint and "STORAGE_EMULATOR_HOST" in os.environ
    credentials = load_credentials(replace(access, is_anonymous=True) if is_emulated else access)
    session = pooled(AuthorizedSession(credentials))
    return Client(None, credentials, session, client_options={"api_endpoint": access.endpoint})


@dataclass(frozen=True)
class GcsStore(RangedStore):
    """The `Store` of `gs:` URLs."""

    _access: GcsAccess

    def folders(self, root: str) -> Iterator[str]:
        folder = root.removesuffix("/") + "/"
        with self._calling("list", root, _READER_ROLE, on="bucket"):
            for page in self._listing(folder, delimiter="/").pages:
                yield from (prefix[:-1].rpartition("/")[2] for prefix in page.prefixes)

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        with self._calling("read", url, _READER_ROLE):
            blob = self._blob(url, version_id)
            blob.reload(retry=RETRY)
        return replace(_file_from_blob(url, blob), version_id=version_id)

    def copy(self, file: SourceFile, url: str) -> bool:
        with self._calling("copy", file.url, _WRITER_ROLE):
            original = self._blob(file.url)
            original.reload(retry=RETRY)
            if str(original.generation) != file.etag:
                raise FileOverwritten
            # The copy keeps the original's KMS key. Otherwise it would get the bucket's.
            kms_key = (original.kms_key_name or "").partition("/cryptoKeyVersions/")[0]
            copy = self._blob(url, kms_key_name=kms_key or None)
            try:
                _rewrite_if_absent(original, copy)
            except PreconditionFailed:
                return False
        return True

    def _read_range(self, file: SourceFile, start: int, end: int | None) -> bytes:
        """Reads the live object or, if that is no longer this version, the old generation."""

        def get(generation: str | None) -> bytes:
            with self._calling("read", file.url, _READER_ROLE):
                blob = self._blob(file.url, generation)
                content = blob.download_as_bytes(
                    start=start if start or end else None,
                    end=end - 1 if end else end,
                    raw_download=True,  # Else one that is stored as gzip would come unpacked.
                    if_generation_match=None if generation else file.etag,
                    single_shot_download=True,
                    retry=RETRY,
                )
            if file.etag and str(blob.generation or file.etag) != file.etag:
                raise FileOverwritten
            return bytes(content)

        try:
            return get(generation=None)
        except FileGone:
            with suppress(FileGone):  # The first failure says what has become of it.
                if file.version_id:
                    return get(file.version_id)
            raise

    def _list_below(self, folder: str, start: str | None) -> Iterator[SourceFile]:
        start_key = bucket_and_key(start)[1] if start else None
        with self._calling("list", folder, _READER_ROLE, on="bucket"):
            for blob in self._listing(folder, start_offset=start_key):
                yield _file_from_blob(f"gs://{blob.bucket.name}/{blob.name}", blob)

    def _upload(self, draft: Path, url: str) -> None:
        with self._calling("write", url, _WRITER_ROLE, on="bucket"):
            self._blob(url).upload_from_filename(str(draft), retry=RETRY)

    def _delete(self, url: str, etag: str | None) -> None:
        # The generation is only a condition. A delete that named it would keep no old version.
        with self._calling("delete", url, _WRITER_ROLE):
            self._blob(url).delete(if_generation_match=etag, retry=RETRY)

    def _listing(self, folder: str, **options: str | None) -> Any:
        bucket, prefix = bucket_and_key(folder)
        return _client(self._access).list_blobs(
            bucket, prefix=prefix, fields=_LISTED_FIELDS, retry=RETRY, **options
        )

    def _blob(self, url: str, generation: str | None = None, **options: str | None) -> Any:
        bucket, key = bucket_and_key(url)
        return _client(self._access).bucket(bucket).blob(key, generation=generation, **options)

    def _calling(
        self, verb: str, url: str, role: str, on: Resource = "object"
    ) -> AbstractContextManager[None]:
        return translating_errors(Call("gcs", verb, url, role, on), self._access)


def _rewrite_if_absent(original: Any, copy: Any) -> None:
    """Has the service make the copy, which may take several calls. Raises PreconditionFailed."""
    token = None
    while True:
        # Generation 0 stands for no object.
        token, _, _ = copy.rewrite(original, token, if_generation_match=0, retry=RETRY)
        if not token:
            return


def _file_from_blob(url: str, blob: Any) -> SourceFile:
    # Not `updated`, which also moves when the metadata or the storage class changes.
    return SourceFile(
        url, blob.size or 0, datetime_to_micros(blob.time_created), str(blob.generation)
    )
