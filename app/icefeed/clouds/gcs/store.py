"""Objects in Google Cloud Storage. An object's generation stands for its ETag."""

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

from icefeed.clouds.calls import Call, pooled
from icefeed.clouds.gcs.access import GcsAccess
from icefeed.clouds.gcs.clients import credentials_of, translated
from icefeed.clouds.ranged import RangedStore
from icefeed.errors import FileGone, FileOverwritten
from icefeed.schema.text import micros_of
from icefeed.storage.files import SourceFile, bucket_and_key

RETRY = DEFAULT_RETRY.with_timeout(20)

_TO_READ, _TO_WRITE = "roles/storage.objectViewer", "roles/storage.objectUser"
_LISTED = "items(name,size,generation,timeCreated),prefixes,nextPageToken"


@lru_cache(maxsize=16)
def _client(access: GcsAccess) -> Any:
    is_emulated = not access.endpoint and "STORAGE_EMULATOR_HOST" in os.environ
    credentials = credentials_of(replace(access, is_anonymous=True) if is_emulated else access)
    session = pooled(AuthorizedSession(credentials))
    return Client(None, credentials, session, client_options={"api_endpoint": access.endpoint})


@dataclass(frozen=True)
class GcsStore(RangedStore):
    """The store of `gs:` URLs."""

    _access: GcsAccess

    def folders(self, root: str) -> Iterator[str]:
        folder = root.removesuffix("/") + "/"
        with self._calling("list", root, _TO_READ, on="bucket"):
            for page in self._listing(folder, delimiter="/").pages:
                yield from (prefix[:-1].rpartition("/")[2] for prefix in page.prefixes)

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        with self._calling("read", url, _TO_READ):
            (blob := self._blob(url, version_id)).reload(retry=RETRY)
        return replace(_described(url, blob), version_id=version_id)

    def copy(self, file: SourceFile, url: str) -> bool:
        with self._calling("copy", file.url, _TO_WRITE):
            (original := self._blob(file.url)).reload(retry=RETRY)
            if str(original.generation) != file.etag:
                raise FileOverwritten
            key = (original.kms_key_name or "").partition("/cryptoKeyVersions/")[0]
            copy, token = self._blob(url, kms_key_name=key or None), None  # Or the bucket's.
            try:
                # Generation 0 stands for no object.
                while token := copy.rewrite(original, token, if_generation_match=0, retry=RETRY)[0]:
                    continue
            except PreconditionFailed:
                return False
        return True

    def _range(self, file: SourceFile, start: int, end: int | None) -> bytes:
        def get(generation: str | None) -> bytes:
            with self._calling("read", file.url, _TO_READ):
                content = (blob := self._blob(file.url, generation)).download_as_bytes(
                    start=start or (0 if end else None),
                    end=end and end - 1,
                    raw_download=True,  # Else one that is stored as gzip would come unpacked.
                    if_generation_match=None if generation else file.etag,
                    single_shot_download=True,
                    retry=RETRY,
                )
            if file.etag and str(blob.generation or file.etag) != file.etag:
                raise FileOverwritten
            return bytes(content)

        try:
            return get(None)
        except FileGone:
            with suppress(FileGone):  # The first failure says what has become of it.
                if file.version_id:
                    return get(file.version_id)
            raise

    def _below(self, folder: str, start: str | None) -> Iterator[SourceFile]:
        with self._calling("list", folder, _TO_READ, on="bucket"):
            for blob in self._listing(folder, start_offset=start and bucket_and_key(start)[1]):
                yield _described(f"gs://{blob.bucket.name}/{blob.name}", blob)

    def _upload(self, draft: Path, url: str) -> None:
        with self._calling("write", url, _TO_WRITE, on="bucket"):
            self._blob(url).upload_from_filename(str(draft), retry=RETRY)

    def _delete(self, url: str, etag: str | None) -> None:
        # Named by its generation, it would not even be kept as an old version.
        with self._calling("delete", url, _TO_WRITE):
            self._blob(url).delete(if_generation_match=etag, retry=RETRY)

    def _listing(self, folder: str, **options: str | None) -> Any:
        bucket, prefix = bucket_and_key(folder)
        return _client(self._access).list_blobs(
            bucket, prefix=prefix, fields=_LISTED, retry=RETRY, **options
        )

    def _blob(self, url: str, generation: str | None = None, **options: str | None) -> Any:
        bucket, key = bucket_and_key(url)
        return _client(self._access).bucket(bucket).blob(key, generation=generation, **options)

    def _calling(self, *call: Any, **options: Any) -> AbstractContextManager[None]:
        return translated(Call("gcs", *call, **options), self._access)


def _described(url: str, blob: Any) -> SourceFile:
    """Its `updated` would also move with its metadata and storage class."""
    return SourceFile(url, blob.size or 0, micros_of(blob.time_created), str(blob.generation))
