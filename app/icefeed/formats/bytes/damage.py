"""Turns the errors of decompressors and archive readers into a file's failure."""

import errno
import gzip
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import cramjam

from icefeed.errors import BrokenFile
from icefeed.storage.store import Readable

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

_DAMAGE_ERRORS = (
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
    cramjam.DecompressionError,
)


class BrokenPacking(BrokenFile):
    """The fault is in an archive or its compression, and not in what a member says."""


class CheckedStream:
    """Wraps an unpacking stream, so that reading damaged data raises BrokenPacking."""

    def __init__(self, stream: Readable, kind: str) -> None:
        self._stream = stream
        self._kind = kind

    def read(self, size: int, /) -> bytes:
        with reporting_damage(self._kind):
            return self._stream.read(size)


@contextmanager
def reporting_damage(kind: str) -> Iterator[None]:
    """Turns the errors of unpacking into BrokenPacking, whose message names this `kind` of data."""
    try:
        yield
    except EOFError as error:
        raise BrokenPacking(f"the {kind} data is cut off; upload the whole file again") from error
    except NotImplementedError as error:
        raise BrokenPacking(f"its {kind} method is not supported ({error}); use Deflate") from error
    except (*_DAMAGE_ERRORS, OSError, ValueError) as error:
        # A zip's damaged index makes it seek before the start; any other errno is the disk's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        # These two libraries have one type of error for damage and for too large a window.
        if isinstance(error, lzma.LZMAError | ZstdError):
            raise BrokenPacking(
                f"the {kind} data is damaged, cut off, or needs too much memory ({error}); upload "
                "the file again, compressed with a window or dictionary of at most 128 MB"
            ) from error
        raise BrokenPacking(
            f"the {kind} data is damaged or cut off ({error}); upload the file again"
        ) from error
