"""The store for Azure, with a hierarchical namespace or without. Both speak the Blob API."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.storage.blob import BlobPrefix, ContainerClient

from icefeed.clouds.azure.access import AzureAccess
from icefeed.clouds.azure.clients import (
    client_options,
    connection_string_parts,
    error_code,
    translating_errors,
)
from icefeed.clouds.calls import Call, Resource
from icefeed.clouds.ranged import RangedStore
from icefeed.errors import FileDeleted, FileOverwritten
from icefeed.schema.times import datetime_to_micros
from icefeed.storage.files import SourceFile, bucket_and_key, canonical
from icefeed.storage.store import StillCopying

_READER_ROLE = "the role Storage Blob Data Reader"
_WRITER_ROLE = "the role Storage Blob Data Contributor"
_BLOCK_BYTES = 4 * 1024**2


@lru_cache(maxsize=64)
def _container(access: AzureAccess, bucket: str) -> Any:
    container, _, host = bucket.partition("@")
    account = host.partition(".")[0]
    endpoint = access.endpoint or connection_string_parts(account).get("blobendpoint")
    return ContainerClient(
        endpoint or f"https://{host.replace('.dfs.', '.blob.', 1)}",
        container,
        max_single_put_size=_BLOCK_BYTES,
        **client_options(access, account),
    )


@dataclass(frozen=True)
class AzureStore(RangedStore):
    """The `Store` of `abfss:` URLs."""

    _access: AzureAccess

    def folders(self, root: str) -> Iterator[str]:
        bucket, prefix = bucket_and_key(root.removesuffix("/") + "/")
        with _calling("list", root, _READER_ROLE, on="bucket"):
            for entry in _container(self._access, bucket).walk_blobs(prefix or None):
                if isinstance(entry, BlobPrefix):
                    yield entry.name[len(prefix) : -1]

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        with _calling("read", url, _READER_ROLE):
            properties = self._blob(url).get_blob_properties()
        if _is_folder(properties):
            raise FileDeleted
        if _is_being_copied(
            properties
        ):  # With a hierarchical namespace, a copy's start is announced.
            raise StillCopying(f"{url} is still being copied.", "azure")
        return _file_from_properties(url, properties)

    def copy(self, file: SourceFile, url: str) -> bool:
        """Copies through this process, as the service's own copy shows before it is whole."""
        with _calling("copy", file.url, _WRITER_ROLE), self.open(file) as body:
            original = self._blob(file.url).get_blob_properties()
            try:
                self._blob(url).upload_blob(
                    iter(partial(body.read, _BLOCK_BYTES), b""),
                    length=file.size,
                    overwrite=False,
                    metadata=original.metadata,
                    content_settings=original.content_settings,
                    encryption_scope=original.encryption_scope,
                )
            except HttpResponseError as error:
                if error_code(error) not in ("BlobAlreadyExists", "ConditionNotMet"):
                    raise
                return False
        return True

    def _read_range(self, file: SourceFile, start: int, end: int | None) -> bytes:
        try:
            with _calling("read", file.url, _READER_ROLE):
                download = self._blob(file.url).download_blob(
                    offset=start if start or end else None,
                    length=end - start if end else end,
                    decompress=False,  # Else one that is stored as gzip would come unpacked.
                    **_if_match(file.etag),
                )
                return bytes(download.readall())
        except FileOverwritten:
            self.describe(file.url)  # The condition also fails for one that was deleted.
            raise

    def _list_below(self, folder: str, start: str | None) -> Iterator[SourceFile]:
        bucket, prefix = bucket_and_key(folder)
        start_key = bucket_and_key(start)[1] if start else None
        with _calling("list", folder, _READER_ROLE, on="bucket"):
            try:
                container = _container(self._access, bucket)
                for properties in container.list_blobs(
                    prefix or None, include=["metadata", "copy"], start_from=start_key
                ):
                    if not (_is_folder(properties) or _is_being_copied(properties)):
                        yield _file_from_properties(
                            canonical(f"abfss://{bucket}/{properties.name}"), properties
                        )
            except HttpResponseError as error:
                if error.status_code not in (400, 404, 409) or not self._leads_through_file(folder):
                    raise

    def _leads_through_file(self, folder: str) -> bool:
        """Whether a step of the path is a file. A hierarchical namespace refuses to list it."""
        bucket, prefix = bucket_and_key(folder)
        for key in accumulate(prefix.split("/")[:-1], "{}/{}".format):
            with suppress(ResourceNotFoundError):
                blob = _container(self._access, bucket).get_blob_client(key)
                if not _is_folder(blob.get_blob_properties()):
                    return True
        return False

    def _upload(self, draft: Path, url: str) -> None:
        with _calling("write", url, _WRITER_ROLE, on="bucket"), draft.open("rb") as content:
            self._blob(url).upload_blob(content, overwrite=True)

    def _delete(self, url: str, etag: str | None) -> None:
        with _calling("delete", url, _WRITER_ROLE):
            self._blob(url).delete_blob(**_if_match(etag))

    def _blob(self, url: str) -> Any:
        bucket, key = bucket_and_key(url)
        return _container(self._access, bucket).get_blob_client(key)


def _calling(
    verb: str, url: str, role: str, on: Resource = "object"
) -> AbstractContextManager[None]:
    return translating_errors(Call("azure", verb, url, role, on))


def _if_match(etag: str | None) -> dict[str, Any]:
    return {"etag": f'"{etag}"', "match_condition": MatchConditions.IfNotModified} if etag else {}


def _is_folder(properties: Any) -> bool:
    return any(name.lower() == "hdi_isfolder" for name in properties.metadata or ())


def _is_being_copied(properties: Any) -> bool:
    return bool(properties.copy.status == "pending")


def _file_from_properties(url: str, properties: Any) -> SourceFile:
    # An ETag is bare in a listing, and quoted in a header.
    return SourceFile(
        url,
        properties.size,
        datetime_to_micros(properties.last_modified),
        properties.etag.strip('"'),
    )
