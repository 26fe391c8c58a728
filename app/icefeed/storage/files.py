"""`SourceFile`, and functions on URLs that give every spelling of a location one form."""

import os
import re
from dataclasses import dataclass, field, fields
from operator import attrgetter
from pathlib import Path

from icefeed.config.schemes import any_bucket, cloud_of, split_sftp
from icefeed.storage.contents import Content, Increment
from icefeed.storage.declared import Declared

_BLOB_HOST = re.compile(r"^([^/@]+@[^/]+?)\.blob\.")
_IN_ACCESS_POINT = re.compile(r"(arn:[^/]+:accesspoint/[^/]+)/?(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """Identifies one version of a file, as a listing or a notification described it."""

    url: str
    """Its canonical URL, such as `s3://bucket/key` or `file:///path`. Never percent-encoded."""
    size: int
    modified_micros: int
    etag: str | None = None
    version_id: str | None = None
    """The store's id of this version. It is only a hint for reading, and no part of `version`."""
    target: str | None = field(default=None, compare=False, repr=False)
    """Its real URL, if a listing came to it through a link below the listed folder."""
    declared: Declared | None = field(default=None, compare=False, repr=False)
    """What a manifest says of it."""
    content: Content | None = field(default=None, compare=False, repr=False)
    """Its content, if that was measured before it was read."""
    increment: Increment | None = field(default=None, compare=False, repr=False)
    """The lines that are to load, if not all are."""

    def __reduce__(self) -> tuple[object, ...]:
        """Has it pickled as its arguments. A frozen dataclass with slots is slow to pickle."""
        return SourceFile, _ARGUMENTS_OF(self)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def version(self) -> str:
        """A tag that changes whenever the content does.

        It may also change while the content stays the same, which only a checksum can tell.
        """
        return f"{self.etag or self.modified_micros}:{self.size}"

    @property
    def identity(self) -> tuple[str, str]:
        """The URL and version, which are the same whether the file was listed or announced."""
        return self.url, self.version


_ARGUMENTS_OF = attrgetter(*(one.name for one in fields(SourceFile)))


def is_s3(location: str) -> bool:
    return cloud_of(location) == "s3"


def is_local(location: str) -> bool:
    return location.startswith("file:") or "://" not in location


def local_path(location: str) -> str:
    """Returns the absolute, normalised path of a `file:` URL or of a path."""
    if location.startswith("file:///") and location[8:9] != "/":  # A fast path, for listed files.
        return os.path.normpath(location[7:])
    path = re.sub(r"^file:(//(localhost)?(?=/))?", "", location)
    return os.path.abspath(re.sub("^/+", "/", os.path.expanduser(path)))


def canonical(location: str) -> str:
    """Returns the one URL by which the ledger knows a location, however it is spelt."""
    if cloud := cloud_of(location):
        rest = location.partition("://")[2]
        if cloud == "azure":  # An account there has two hosts for the same files.
            rest = _BLOB_HOST.sub(r"\1.dfs.", rest)
        return any_bucket(cloud) + rest
    if sftp := split_sftp(location):
        server, path = sftp
        return f"{server}{path}"
    return "file://" + local_path(location) if is_local(location) else location


def resolve_links(url: str) -> str:
    """Returns a local URL with its links resolved, and any other URL as it is."""
    return "file://" + os.path.realpath(local_path(url)) if is_local(url) else url


def for_hadoop(location: str) -> str:
    """Returns the location as Hadoop needs it: with `s3a:` for S3, and `file:` for a path."""
    if is_s3(location):
        return "s3a://" + location.partition("://")[2]
    return canonical(location) if is_local(location) else location


def bucket_and_key(url: str) -> tuple[str, str]:
    """Splits an object's URL into its bucket and its key.

    An access point's ARN, slash and all, stands for a bucket. So does Azure's `container@host`.
    """
    rest = url.partition("://")[2]
    if match := _IN_ACCESS_POINT.match(rest):
        return match[1], match[2]
    bucket, _, key = rest.partition("/")
    return bucket, key


def is_directory_bucket(bucket: str) -> bool:
    """Whether this is a directory bucket of S3 Express."""
    return bucket.endswith("--x-s3")


def is_in_table_bucket(url: str) -> bool:
    """Whether the URL is in a bucket of S3 Tables.

    That service keeps its tables tidy itself, and lets nobody list or delete their files.
    """
    return is_s3(url) and bucket_and_key(url)[0].endswith("--table-s3")


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "icefeed").absolute()


def escape_surrogates(text: str) -> str:
    """Spells out what UTF-8 cannot hold, such as a local file name in another encoding."""
    return text.encode("utf-8", "backslashreplace").decode()
