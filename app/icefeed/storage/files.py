"""A file as it was found, and the names that make two spellings one file."""

import os
import re
from dataclasses import dataclass

_S3 = re.compile(r"s3[an]?://", re.IGNORECASE)
_IN_ACCESS_POINT = re.compile(r"(arn:[^/]+:accesspoint/[^/]+)/?(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class SourceFile:
    url: str
    """`s3://bucket/key` or `file:///path`, never percent-encoded."""
    size: int
    modified_micros: int
    etag: str | None = None
    version_id: str | None = None
    """Only a hint for reading."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def version(self) -> str:
        """It changes with the content, and sometimes without: a checksum then tells."""
        return f"{self.etag or self.modified_micros}:{self.size}"

    @property
    def identity(self) -> tuple[str, str]:
        """The same whether the file was listed or announced."""
        return self.url, self.version


def is_s3(location: str) -> bool:
    return bool(_S3.match(location))


def is_local(location: str) -> bool:
    return location.startswith("file:") or "://" not in location


def local_path(location: str) -> str:
    path = re.sub(r"^file:(//(localhost)?(?=/))?", "", location)
    return os.path.abspath(re.sub("^/+", "/", os.path.expanduser(path)))


def canonical(location: str) -> str:
    if is_s3(location):
        return _S3.sub("s3://", location, count=1)
    return "file://" + local_path(location) if is_local(location) else location


def for_hadoop(location: str) -> str:
    if is_s3(location):
        return "s3a://" + location.partition("://")[2]
    return canonical(location)


def bucket_and_key(url: str) -> tuple[str, str]:
    """An access point's ARN, slash and all, stands for a bucket."""
    rest = url.partition("://")[2]
    if found := _IN_ACCESS_POINT.match(rest):
        return found[1], found[2]
    bucket, _, key = rest.partition("/")
    return bucket, key


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith("--x-s3")


def is_in_table_bucket(url: str) -> bool:
    """S3 Tables keeps its tables tidy itself, and lets nobody list or delete their files."""
    return is_s3(url) and bucket_and_key(url)[0].endswith("--table-s3")


def storable(text: str) -> str:
    """Spell out what UTF-8 cannot hold, such as a local file name in another encoding."""
    return text.encode("utf-8", "backslashreplace").decode()
