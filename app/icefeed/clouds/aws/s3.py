"""The store for S3, and for services that are compatible with it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import S3Transfer
from botocore.exceptions import HTTPClientError, IncompleteReadError

from icefeed import hooks
from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws import copying
from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.objects import ObjectStore
from icefeed.errors import (
    BrokenFile,
    FileDeleted,
    FileDenied,
    FileGone,
    FileOverwritten,
    IcefeedError,
    NoBucket,
    TransientError,
)
from icefeed.schema.times import datetime_to_micros
from icefeed.storage.files import SourceFile, bucket_and_key, is_directory_bucket
from icefeed.storage.store import blaming_the_temporary_folder

_NO_BUCKET = "the bucket does not exist. Check its name and endpoint."
_LIST_PERMISSION = "s3:ListBucket; for another's bucket, see aws.requester_pays and aws.anonymous"
_RESUMES = 3


class _Body:
    """An open object, which is hashed as it is read, and resumed if the connection breaks.

    Faults are translated as they happen, before a decompressor can take them for damage.
    """

    def __init__(self, reply: Any, url: str, resume: Callable[[int], Any]) -> None:
        """`resume` requests the rest of the object, given how many bytes have been read."""
        self.position = 0
        self.digest = xxhash.xxh3_128()
        self._body = reply["Body"]
        self._url = url
        self._resume = resume

    def read(self, size: int | None, /) -> bytes:
        with _reading(self._url):
            for resumes_left in reversed(range(_RESUMES + 1)):
                try:
                    data = bytes(self._body.read(size))
                    break
                except (HTTPClientError, IncompleteReadError):
                    if not resumes_left:
                        raise
                self._body.close()
                self._body = self._resume(self.position)["Body"]
        self.position += len(data)
        self.digest.update(data)
        return data

    def close(self) -> None:
        self._body.close()


@dataclass(frozen=True)
class S3Store(ObjectStore):
    """The `Store` of `s3:` URLs."""

    _access: AwsAccess

    @property
    def _client(self) -> Any:
        return aws.client("s3", self._access)

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        bucket, key = bucket_and_key(root)
        folder = _as_prefix(key)
        start = {"StartAfter": bucket_and_key(after)[1]} if after else {}
        with _on_bucket(f"list {root}", _LIST_PERMISSION):
            is_folder = False
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder, **start):
                for entry in page.get("Contents", ()):
                    is_folder = True
                    if not entry["Key"].endswith("/"):
                        yield _file_from_listing(bucket, entry)
            if not is_folder and folder != key and not after:
                yield from self._list_exactly(root)

    def folders(self, root: str) -> Iterator[str]:
        bucket, key = bucket_and_key(root)
        folder = _as_prefix(key)
        with _on_bucket(f"list {root}", _LIST_PERMISSION):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder, Delimiter="/"):
                for entry in page.get("CommonPrefixes", ()):
                    yield entry["Prefix"][len(folder) : -1]

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        """Describes the object by a GET of one byte, as HEAD does not say why it was refused."""
        where = aws.object_at(url)
        if version_id:
            where["VersionId"] = version_id
        try:
            with self._reading_or_deleted(url, version_id):
                reply = self._client.get_object(Range="bytes=0-0", **where)
                reply["Body"].read(1)
        except FileOverwritten:  # The range does not fit: the object is empty.
            with _reading(url, version_id):
                reply = self._client.head_object(**where)
        return replace(_file_from_reply(url, _whole_size(reply), reply), version_id=version_id)

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[_Body]:
        def get(bytes_read: int) -> Any:
            return self._get(file, offset + bytes_read)

        reply = get(0)
        with closing(_Body(reply, file.url, resume=get)) as body:
            size = _whole_size(reply, default=file.size)
            if size != file.size:
                raise BrokenFile(
                    f"it has {size:,} bytes, not the {file.size:,} that were announced; "
                    "correct the notification"
                )
            with blaming_the_temporary_folder(file.url):
                yield body
        if body.position == file.size:
            self._remember(file, body.digest.hexdigest())

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        def get(bytes_read: int) -> Any:
            with self._reading_or_deleted(url):
                return self._client.get_object(**_get_arguments(url, start + bytes_read, end))

        with closing(_Body(get(0), url, resume=get)) as body:
            return body.read(None)

    def publish(self, draft: Path, url: str) -> None:
        arguments = dict(self._access.upload_arguments)
        with _on_bucket(f"write {url}", "s3:PutObject"):
            try:
                with S3Transfer(self._client) as transfer:
                    transfer.upload_file(str(draft), *bucket_and_key(url), extra_args=arguments)
            except S3UploadFailedError as error:
                raise (error.__context__ or error) from None  # The wrapper has lost the code.
            finally:
                draft.unlink()

    def delete(self, url: str) -> None:
        if self._access.may_delete:
            with _on_bucket(f"delete {url}", "s3:DeleteObject"):
                self._client.delete_object(**aws.object_at(url))

    def remove(self, file: SourceFile) -> None:
        self._head_if_unchanged(file)  # Some stores ignore the condition on the delete.
        hooks.reach("before_removal")
        with _changing(f"delete {file.url}", "s3:DeleteObject"):
            self._client.delete_object(**aws.object_at(file.url), IfMatch=f'"{file.etag}"')

    def copy(self, file: SourceFile, url: str) -> bool:
        self._head_if_unchanged(file)  # Some stores ignore a condition on the original.
        with _changing(f"copy {file.url} to {url}", "s3:PutObject and the tagging actions"):
            return copying.copy(self._client, file, url, dict(self._access.upload_arguments))

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        """Tags this version, and checks afterwards that the object is still the same.

        Tagging takes no condition, so in a bucket without versions the tag may hit newer content.
        Its value is then changed to `not <value>`.
        """
        where = aws.object_at(file.url)
        version_id = self._head_if_unchanged(file).get("VersionId")
        if version_id:
            where["VersionId"] = version_id

        def put(text: str) -> None:
            with _changing(f"tag {file.url}", "s3:GetObjectTagging and s3:PutObjectTagging"):
                tags = self._client.get_object_tagging(**where)["TagSet"]
                tags = [*(tag for tag in tags if tag["Key"] != key), {"Key": key, "Value": text}]
                self._client.put_object_tagging(**where, Tagging={"TagSet": tags})

        hooks.reach("before_removal")
        put(value)
        try:
            self._head_if_unchanged(file)
        except FileOverwritten:
            if version_id in (None, "null"):
                put(f"not {value}")
            raise

    def _head_if_unchanged(self, file: SourceFile) -> Any:
        """Returns the object's headers. Raises FileGone unless it is still this version."""
        with self._reading_or_deleted(file.url):
            reply = self._client.head_object(**aws.object_at(file.url))
        if reply["ETag"].strip('"') != file.etag:
            raise FileOverwritten
        return reply

    def _get(self, file: SourceFile, offset: int) -> Any:
        """Requests this version from `offset` on: by its ETag, and failing that by its id."""
        request = _get_arguments(file.url, offset) | {"IfMatch": f'"{file.etag}"'}
        try:
            with self._reading_or_deleted(file.url):
                return self._client.get_object(**request)
        except (FileGone, FileDenied):
            # The id comes second: it needs a further permission, and one ETag is one content.
            if file.version_id is None:
                raise
        with _reading(file.url, file.version_id):
            return self._client.get_object(**request, VersionId=file.version_id)

    def _list_exactly(self, url: str) -> Iterator[SourceFile]:
        """Yields the object with exactly this URL, if a listing shows one."""
        bucket, key = bucket_and_key(url)
        if is_directory_bucket(bucket):  # It takes only prefixes that end in a slash.
            with suppress(FileGone):
                yield self.describe(url)
            return
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        for entry in page.get("Contents", ()):
            if entry["Key"] == key:
                yield _file_from_listing(bucket, entry)

    @contextmanager
    def _reading_or_deleted(self, url: str, version_id: str | None = None) -> Iterator[None]:
        """Translates the errors of a read, and tells a deleted object from a denied one.

        To one who may list only a prefix, S3 says "denied" of an object that was deleted.
        """
        try:
            with _reading(url, version_id):
                yield
        except FileDenied as denial:
            if version_id or is_directory_bucket(bucket_and_key(url)[0]):
                raise
            try:
                with _on_bucket(f"list {url}", _LIST_PERMISSION):
                    is_there = any(self._list_exactly(url))
            except TransientError:
                raise
            except IcefeedError:
                raise denial from denial.__cause__
            if is_there:
                raise
            raise FileDeleted from denial.__cause__


def _as_prefix(key: str) -> str:
    """Returns the key with a slash at its end, unless it is empty and means the whole bucket."""
    return key if key.endswith("/") or not key else key + "/"


def _get_arguments(url: str, start: int, end: int | None = None) -> dict[str, str]:
    """Returns the arguments of a GET. Only one of the whole object asks for its checksum."""
    if start or end:
        return aws.object_at(url) | {"Range": f"bytes={start}-{end - 1 if end else ''}"}
    return aws.object_at(url) | {"ChecksumMode": "ENABLED"}


def _on_bucket(attempt: str, permission: str) -> AbstractContextManager[None]:
    """Translates the errors of a call that needs only the bucket to exist."""

    def explain(refusal: aws.AwsError) -> IcefeedError | None:
        is_missing = refusal.code == "NoSuchBucket"
        return NoBucket(f"Cannot {attempt}: {_NO_BUCKET}") if is_missing else None

    return aws.translating_errors(attempt, permission, explain)


def _changing(attempt: str, permission: str) -> AbstractContextManager[None]:
    """Translates the errors of a call that deletes, copies or tags one version of an object."""

    def explain(refusal: aws.AwsError) -> IcefeedError | None:
        if refusal.code in ("PreconditionFailed", "412"):
            return FileOverwritten()
        return FileDeleted() if refusal.code in ("NoSuchKey", "NoSuchVersion", "404") else None

    return aws.translating_errors(attempt, permission, explain)


def _reading(url: str, version_id: str | None = None) -> AbstractContextManager[None]:
    """Translates the errors of a read."""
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
                return BrokenFile("the object is archived; restore it, then run `icefeed retry`")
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

    return aws.translating_errors(f"read {url}", permission, explain)


def _whole_size(reply: dict[str, Any], default: int = 0) -> int:
    """Returns the size of the whole object, even from the reply to a request for a range."""
    total = reply.get("ContentRange", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else int(reply.get("ContentLength", default))


def _file_from_listing(bucket: str, entry: dict[str, Any]) -> SourceFile:
    return _file_from_reply(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)


def _file_from_reply(url: str, size: int, reply: dict[str, Any]) -> SourceFile:
    return SourceFile(
        url, size, datetime_to_micros(reply["LastModified"]), reply["ETag"].strip('"')
    )
