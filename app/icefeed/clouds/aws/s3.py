"""Objects in S3 or a compatible store."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from boto3.exceptions import S3UploadFailedError

from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws.access import AwsAccess
from icefeed.errors import (
    BrokenFile,
    FileDeleted,
    FileDenied,
    FileGone,
    FileOverwritten,
    IcefeedError,
    NoBucket,
)
from icefeed.schema.text import EPOCH
from icefeed.storage.files import SourceFile, bucket_and_key

_NO_BUCKET = "the bucket does not exist. Check its name and endpoint."


class _Body:
    """Faults are translated as they happen, before a decompressor can take them for damage."""

    def __init__(self, body: Any, url: str) -> None:
        self._body = body
        self._url = url

    def read(self, size: int, /) -> bytes:
        with _reading(self._url):
            return bytes(self._body.read(size))


@dataclass(frozen=True)
class S3Store:
    """The store of `s3:` URLs."""

    _access: AwsAccess

    @property
    def _client(self) -> Any:
        return aws.client("s3", self._access)

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        bucket, key = bucket_and_key(root)
        folder = key if key.endswith("/") or not key else key + "/"
        start = {"StartAfter": bucket_and_key(after)[1]} if after else {}
        with on_bucket(f"list {root}", "s3:ListBucket"):
            found = False
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder, **start):
                for entry in page.get("Contents", ()):
                    found = True
                    if not entry["Key"].endswith("/"):
                        yield _listed(bucket, entry)
            if not found and folder != key and not after:
                page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
                yield from (_listed(bucket, e) for e in page.get("Contents", ()) if e["Key"] == key)

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        """By a GET of one byte, because HEAD does not say why it was refused."""
        bucket, key = bucket_and_key(url)
        where = {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})
        try:
            with _reading(url, version_id):
                reply = self._client.get_object(Range="bytes=0-0", **where)
                reply["Body"].read(1)
        except FileOverwritten:  # The range does not fit: the object is empty.
            with _reading(url, version_id):
                reply = self._client.head_object(**where)
        return replace(_described(url, _whole_size(reply), reply), version_id=version_id)

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[_Body]:
        try:
            reply = self._get(file, offset)
        except (FileGone, FileDenied):
            # Second, because it needs a further permission and one ETag is one content.
            if file.version_id is None:
                raise
            reply = self._get(file, offset, file.version_id)
        with closing(reply["Body"]) as body:
            if (size := _whole_size(reply, file.size)) != file.size:
                raise BrokenFile(
                    f"it has {size:,} bytes, not the {file.size:,} that were announced; "
                    "correct the notification"
                )
            yield _Body(body, file.url)

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        bucket, key = bucket_and_key(url)
        part = {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {}
        with _reading(url):
            return bytes(self._client.get_object(Bucket=bucket, Key=key, **part)["Body"].read())

    def checksum(self, file: SourceFile) -> None:
        """The ETag is one already."""

    def draft(self, url: str) -> Path:
        descriptor, path = tempfile.mkstemp(prefix="icefeed-", suffix=".parquet")
        os.close(descriptor)
        return Path(path)

    def publish(self, draft: Path, url: str) -> None:
        arguments = dict(self._access.upload_arguments)
        with on_bucket(f"write {url}", "s3:PutObject"):
            try:
                self._client.upload_file(str(draft), *bucket_and_key(url), ExtraArgs=arguments)
            except S3UploadFailedError as error:
                raise (error.__context__ or error) from None  # The wrapper has lost the code.
            finally:
                draft.unlink()

    def delete(self, url: str) -> None:
        bucket, key = bucket_and_key(url)
        with on_bucket(f"delete {url}", "s3:DeleteObject"):
            self._client.delete_object(Bucket=bucket, Key=key)

    def _get(self, file: SourceFile, offset: int, version_id: str | None = None) -> Any:
        bucket, key = bucket_and_key(file.url)
        extra = {"Range": f"bytes={offset}-"} if offset else {}
        extra |= {"VersionId": version_id} if version_id else {}
        with _reading(file.url, version_id):
            return self._client.get_object(
                Bucket=bucket, Key=key, IfMatch=f'"{file.etag}"', **extra
            )


def on_bucket(attempt: str, permission: str) -> AbstractContextManager[None]:
    def explain(refusal: aws.AwsError) -> IcefeedError | None:
        missing = refusal.code == "NoSuchBucket"
        return NoBucket(f"Cannot {attempt}: {_NO_BUCKET}") if missing else None

    return aws.translated(attempt, permission, explain)


def _reading(url: str, version_id: str | None = None) -> AbstractContextManager[None]:
    permission = "s3:GetObjectVersion" if version_id else "s3:GetObject"

    def explain(refusal: aws.AwsError) -> IcefeedError:
        match refusal.code:
            case "NoSuchKey" | "NoSuchVersion" | "MethodNotAllowed" | "404":
                return FileDeleted()
            case "InvalidArgument" if version_id:  # The bucket knows no such version id.
                return FileDeleted()
            case "PreconditionFailed" | "InvalidRange":
                return FileOverwritten()
            case "InvalidObjectState":
                return BrokenFile("the object is archived; restore it and copy it to a new name")
            case "NoSuchBucket":
                cause = _NO_BUCKET
            case _ if refusal.is_denial:
                cause = (
                    f"access is denied{refusal.detail}. Grant {permission}, kms:Decrypt if it has "
                    "a KMS key, and s3:ListBucket, without which a deleted object looks denied."
                )
            case code:
                cause = f"S3 answered {code}. Check the credentials, region and encryption key."
        return FileDenied(f"Cannot read {url}: {cause}")

    return aws.translated(f"read {url}", permission, explain)


def _whole_size(reply: dict[str, Any], unless_given: int = 0) -> int:
    total = reply.get("ContentRange", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else int(reply.get("ContentLength", unless_given))


def _listed(bucket: str, entry: dict[str, Any]) -> SourceFile:
    return _described(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)


def _described(url: str, size: int, found: dict[str, Any]) -> SourceFile:
    micros = (found["LastModified"] - EPOCH) // timedelta(microseconds=1)
    return SourceFile(url, size, micros, found["ETag"].strip('"'))
