"""Objects in S3 or a compatible store."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.config import Config

from icefeed.errors import BrokenFile, FileGone, IcefeedError, PassingFault
from icefeed.schema.values import EPOCH
from icefeed.storage.access import S3Access
from icefeed.storage.files import SourceFile, bucket_and_key

_PASSING_CODES = {
    *("SlowDown", "Throttling", "ThrottlingException", "RequestTimeout", "OperationAborted"),
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"),
}
_PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
)
_client_lock = Lock()


class _Body:
    """Faults are translated as they happen, before a decompressor can take them for damage."""

    def __init__(self, body: Any, url: str) -> None:
        self._body = body
        self._url = url

    def read(self, size: int, /) -> bytes:
        with _translated("read", self._url, "s3:GetObject"):
            return bytes(self._body.read(size))


class S3Store:
    def __init__(self, access: S3Access) -> None:
        self._access = access
        with _client_lock, _translated("reach", "S3", ""):
            self._client = _client(access)

    def list(self, root: str, enter: Callable[[str], bool]) -> Iterator[SourceFile]:
        bucket, key = bucket_and_key(root)
        folder = key if key.endswith("/") or not key else key + "/"
        with _translated("list", root, "s3:ListBucket"):
            found = False
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder):
                for entry in page.get("Contents", ()):
                    found = True
                    if not entry["Key"].endswith("/"):
                        yield _described(bucket, entry)
            if not found and folder != key:
                page = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
                yield from (
                    _described(bucket, e) for e in page.get("Contents", ()) if e["Key"] == key
                )

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[_Body]:
        bucket, key = bucket_and_key(file.url)
        extra = {"Range": f"bytes={offset}-"} if offset else {}
        with _translated("read", file.url, "s3:GetObject"):
            reply = self._client.get_object(
                Bucket=bucket, Key=key, IfMatch=f'"{file.etag}"', **extra
            )
        with closing(reply["Body"]) as body:
            yield _Body(body, file.url)

    def draft(self, url: str) -> Path:
        descriptor, path = tempfile.mkstemp(prefix="icefeed-", suffix=".parquet")
        os.close(descriptor)
        return Path(path)

    def publish(self, draft: Path, url: str) -> None:
        arguments = dict(self._access.upload_arguments)
        with _translated("write", url, "s3:PutObject"):
            try:
                self._client.upload_file(str(draft), *bucket_and_key(url), ExtraArgs=arguments)
            except S3UploadFailedError as error:
                raise (error.__context__ or error) from None  # The wrapper has lost the code.
            finally:
                draft.unlink()


@lru_cache(maxsize=8)
def _client(access: S3Access) -> Any:
    session = boto3.Session(
        access.access_key, access.secret_key, access.session_token, access.region
    )
    config = Config(
        retries={"mode": "standard", "max_attempts": 2},
        connect_timeout=10,
        max_pool_connections=32,
        # Many compatible stores refuse the newer checksums.
        request_checksum_calculation="when_required",
    )
    return session.client("s3", endpoint_url=access.endpoint, config=config)


def _described(bucket: str, entry: dict[str, Any]) -> SourceFile:
    micros = (entry["LastModified"] - EPOCH) // timedelta(microseconds=1)
    return SourceFile(
        f"s3://{bucket}/{entry['Key']}", entry["Size"], micros, entry["ETag"].strip('"')
    )


@contextmanager
def _translated(verb: str, url: str, permission: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_reply(error.response, f"Cannot {verb} {url}", permission) from error
    except _PASSING_ERRORS as error:
        raise PassingFault(f"Cannot {verb} {url}: {str(error).rstrip('.')}.") from error
    except exceptions.BotoCoreError as error:
        raise IcefeedError(
            f"Cannot {verb} {url}: {error}. Check the AWS_* variables, or the role of this machine."
        ) from error


def _from_reply(reply: dict[str, Any], attempt: str, permission: str) -> IcefeedError:
    code = reply.get("Error", {}).get("Code", "")
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code in _PASSING_CODES or status >= 500 or status == 429:
        return PassingFault(f"{attempt}: S3 answered {code or status}.")
    match code:
        case "NoSuchKey":
            return FileGone("it was deleted after it was found")
        case "PreconditionFailed" | "InvalidRange":
            return FileGone("it changed after it was found")
        case "InvalidObjectState":
            return BrokenFile("the object is archived; restore it and copy it to a new name")
        case "NoSuchBucket":
            return IcefeedError(
                f"{attempt}: the bucket does not exist. Check its name and endpoint."
            )
        case "AccessDenied":
            return IcefeedError(f"{attempt}: access is denied. Grant {permission} to this job.")
    return IcefeedError(
        f"{attempt}: S3 answered {code}. Check the credentials, region and endpoint."
    )
