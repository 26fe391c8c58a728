"""Objects in S3 or a compatible store."""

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
from icefeed.schema.text import micros_of
from icefeed.storage.files import SourceFile, bucket_and_key, is_directory_bucket
from icefeed.storage.store import blaming_the_temporary_folder

_NO_BUCKET = "the bucket does not exist. Check its name and endpoint."
_TO_LIST = "s3:ListBucket; for another's bucket, see aws.requester_pays and aws.anonymous"
_RESUMES = 3


class _Body:
    """Faults are translated as they happen, before a decompressor can take them for damage."""

    def __init__(self, reply: Any, url: str, resume: Callable[[int], Any]) -> None:
        """`resume` asks for what follows so many bytes."""
        self.position = 0
        self.digest = xxhash.xxh3_128()
        self._body = reply["Body"]
        self._url = url
        self._resume = resume

    def read(self, size: int | None, /) -> bytes:
        with _reading(self._url):
            for left in reversed(range(_RESUMES + 1)):
                try:
                    data = bytes(self._body.read(size))
                    break
                except (HTTPClientError, IncompleteReadError):
                    if not left:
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
        with on_bucket(f"list {root}", _TO_LIST):
            found = False
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder, **start):
                for entry in page.get("Contents", ()):
                    found = True
                    if not entry["Key"].endswith("/"):
                        yield _listed(bucket, entry)
            if not found and folder != key and not after:
                yield from self._alone(root)

    def folders(self, root: str) -> Iterator[str]:
        bucket, key = bucket_and_key(root)
        folder = key if key.endswith("/") or not key else key + "/"
        with on_bucket(f"list {root}", _TO_LIST):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder, Delimiter="/"):
                yield from (e["Prefix"][len(folder) : -1] for e in page.get("CommonPrefixes", ()))

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        """By a GET of one byte, because HEAD does not say why it was refused."""
        where = _where(url) | ({"VersionId": version_id} if version_id else {})
        try:
            with self._finding(url, version_id):
                reply = self._client.get_object(Range="bytes=0-0", **where)
                reply["Body"].read(1)
        except FileOverwritten:  # The range does not fit: the object is empty.
            with _reading(url, version_id):
                reply = self._client.head_object(**where)
        return replace(_described(url, _whole_size(reply), reply), version_id=version_id)

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[_Body]:
        reply = self._get(file, offset)
        with closing(_Body(reply, file.url, lambda read: self._get(file, offset + read))) as body:
            if (size := _whole_size(reply, file.size)) != file.size:
                raise BrokenFile(
                    f"it has {size:,} bytes, not the {file.size:,} that were announced; "
                    "correct the notification"
                )
            with blaming_the_temporary_folder(file.url):
                yield body
        if body.position == file.size:
            self._remember(file, body.digest.hexdigest())

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        def get(read: int) -> Any:
            with self._finding(url):
                return self._client.get_object(**_request(url, start + read, end))

        with closing(_Body(get(0), url, get)) as body:
            return body.read(None)

    def publish(self, draft: Path, url: str) -> None:
        arguments = dict(self._access.upload_arguments)
        with on_bucket(f"write {url}", "s3:PutObject"):
            try:
                with S3Transfer(self._client) as transfer:
                    transfer.upload_file(str(draft), *bucket_and_key(url), extra_args=arguments)
            except S3UploadFailedError as error:
                raise (error.__context__ or error) from None  # The wrapper has lost the code.
            finally:
                draft.unlink()

    def delete(self, url: str) -> None:
        if self._access.may_delete:
            with on_bucket(f"delete {url}", "s3:DeleteObject"):
                self._client.delete_object(**_where(url))

    def remove(self, file: SourceFile) -> None:
        """Some stores ignore the condition, so it is also asked first."""
        self._head(file)
        hooks.reach("before_removal")
        with _changing(f"delete {file.url}", "s3:DeleteObject"):
            self._client.delete_object(**_where(file.url), IfMatch=f'"{file.etag}"')

    def copy(self, file: SourceFile, url: str) -> bool:
        self._head(file)  # Some stores ignore a condition on the original.
        with _changing(f"copy {file.url} to {url}", "s3:PutObject and the tagging actions"):
            return copying.copy(self._client, file, url, dict(self._access.upload_arguments))

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        """Tagging takes no condition. Without versions, a tag that hit other content is spoilt."""
        where = _where(file.url)
        where |= {"VersionId": id_} if (id_ := self._head(file).get("VersionId")) else {}

        def put(text: str) -> None:
            with _changing(f"tag {file.url}", "s3:GetObjectTagging and s3:PutObjectTagging"):
                tags = self._client.get_object_tagging(**where)["TagSet"]
                tags = [*(tag for tag in tags if tag["Key"] != key), {"Key": key, "Value": text}]
                self._client.put_object_tagging(**where, Tagging={"TagSet": tags})

        hooks.reach("before_removal")
        put(value)
        try:
            self._head(file)
        except FileOverwritten:
            if id_ in (None, "null"):
                put(f"not {value}")
            raise

    def _head(self, file: SourceFile) -> Any:
        with self._finding(file.url):
            reply = self._client.head_object(**_where(file.url))
        if reply["ETag"].strip('"') != file.etag:
            raise FileOverwritten
        return reply

    def _get(self, file: SourceFile, offset: int) -> Any:
        request = _request(file.url, offset) | {"IfMatch": f'"{file.etag}"'}
        try:
            with self._finding(file.url):
                return self._client.get_object(**request)
        except (FileGone, FileDenied):
            # Second, because it needs a further permission and one ETag is one content.
            if file.version_id is None:
                raise
        with _reading(file.url, file.version_id):
            return self._client.get_object(**request, VersionId=file.version_id)

    def _alone(self, url: str) -> Iterator[SourceFile]:
        """The object of this very name, if there is one."""
        bucket, key = bucket_and_key(url)
        if is_directory_bucket(bucket):  # It takes only prefixes that end in a slash.
            with suppress(FileGone):
                yield self.describe(url)
            return
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        yield from (_listed(bucket, e) for e in page.get("Contents", ()) if e["Key"] == key)

    @contextmanager
    def _finding(self, url: str, version_id: str | None = None) -> Iterator[None]:
        """To one who may list only a prefix, S3 says "denied" of an object that was deleted."""
        try:
            with _reading(url, version_id):
                yield
        except FileDenied as denial:
            if version_id or is_directory_bucket(bucket_and_key(url)[0]):
                raise
            try:
                with on_bucket(f"list {url}", _TO_LIST):
                    is_there = any(self._alone(url))
            except TransientError:
                raise
            except IcefeedError:
                raise denial from denial.__cause__
            raise denial if is_there else FileDeleted() from denial.__cause__


def _where(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(url), strict=True))


def _request(url: str, start: int, end: int | None = None) -> dict[str, str]:
    part = {"Range": f"bytes={start}-{end - 1 if end else ''}"}
    return _where(url) | (part if start or end else {"ChecksumMode": "ENABLED"})


def on_bucket(attempt: str, permission: str) -> AbstractContextManager[None]:
    def explain(refusal: aws.AwsError) -> IcefeedError | None:
        missing = refusal.code == "NoSuchBucket"
        return NoBucket(f"Cannot {attempt}: {_NO_BUCKET}") if missing else None

    return aws.translated(attempt, permission, explain)


def _changing(attempt: str, permission: str) -> AbstractContextManager[None]:
    def explain(refusal: aws.AwsError) -> IcefeedError | None:
        if refusal.code in ("PreconditionFailed", "412"):
            return FileOverwritten()
        return FileDeleted() if refusal.code in ("NoSuchKey", "NoSuchVersion", "404") else None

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

    return aws.translated(f"read {url}", permission, explain)


def _whole_size(reply: dict[str, Any], unless_given: int = 0) -> int:
    total = reply.get("ContentRange", "").rpartition("/")[2]
    return int(total) if total.isdecimal() else int(reply.get("ContentLength", unless_given))


def _listed(bucket: str, entry: dict[str, Any]) -> SourceFile:
    return _described(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry)


def _described(url: str, size: int, found: dict[str, Any]) -> SourceFile:
    return SourceFile(url, size, micros_of(found["LastModified"]), found["ETag"].strip('"'))
