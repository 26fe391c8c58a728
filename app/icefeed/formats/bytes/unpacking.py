"""Opens each kind of compressed stream. An `open_` function returns a stream of what it holds.

Most kinds have no library reader that is both streaming and strict, so they are read here.
"""

import bz2
import gzip
import io
import lzma
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cramjam
import pyarrow as pa

from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, read_fully
from icefeed.storage.store import Readable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LARGEST_WINDOW_BYTES = 128 * 1024**2
"""The most history that a decompressor may keep: zstd's own limit, and twice that of `xz -9`."""
_SNAPPY_START = b"\xff\x06\x00\x00sNaPpY"
_INPUT_BYTES = 128 * 1024
# Deflate64 may expand 30,000 times, and its library takes no limit.
_DEFLATE64_INPUT_BYTES = 1024


class FrameStream:
    """A stream of what a series of compressed frames holds, each read by a new decompressor.

    Python's own readers stop without a word at a later frame whose start is damaged.
    """

    def __init__(self, new_decompressor: Callable[[], Any], source: Readable) -> None:
        self._source = source
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    def read(self, size: int, /) -> bytes:
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._start_of_next_frame()
                if not data:
                    return b""
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                data = self._source.read(_INPUT_BYTES)
                if not data:
                    raise EOFError
            try:
                if unpacked := self._decompressor.decompress(data, size):
                    return bytes(unpacked)
            except OSError as error:  # That is bz2's word for damage.
                raise zlib.error(error) from error

    def _start_of_next_frame(self) -> bytes:
        """Passes over the zeros that may pad a frame. Returns nothing if no frame follows."""
        data: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not data:
            block = self._source.read(_INPUT_BYTES)
            if not block:
                break
            data = block.lstrip(b"\0")
        return data


class _Inflater:
    """zlib's decompressor, with the interface that those of bz2, lzma and zstd have."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj()
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, data: bytes, size: int) -> bytes:
        unpacked = self._inner.decompress(self._inner.unconsumed_tail + data, size)
        self.eof = self._inner.eof
        self.unused_data = self._inner.unused_data
        self.needs_input = len(unpacked) < size
        return unpacked


DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "xz": partial(lzma.LZMADecompressor, memlimit=LARGEST_WINDOW_BYTES + 1024**2),
    "bzip2": bz2.BZ2Decompressor,
    "deflate": _Inflater,
}
"""What makes a decompressor for one frame, by the name of its compression."""


class _BlockStream:
    """A stream of the bytes of some blocks, which are taken only as they are needed."""

    def __init__(self, blocks: Iterator[Any]) -> None:
        self._blocks = blocks
        self._current = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        while not (data := self._current.read(size)):
            if (block := next(self._blocks, None)) is None:
                break
            self._current = io.BytesIO(block)
        return data


class _AsFile(io.RawIOBase):
    """Gives a stream the methods of a file, for a library that asks for them."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._source.read(size)


def open_gzip(source: Any) -> Readable:
    return gzip.GzipFile(fileobj=source, mode="rb")


def open_zstd(source: Readable) -> Readable:
    return FrameStream(DECOMPRESSORS["zstd"], source)


def open_xz(source: Readable) -> Readable:
    return FrameStream(DECOMPRESSORS["xz"], source)


def open_bzip2(source: Readable) -> Readable:
    return FrameStream(DECOMPRESSORS["bzip2"], source)


def open_deflate(source: Readable) -> Readable:
    return FrameStream(DECOMPRESSORS["deflate"], source)


def open_deflate64(source: Readable) -> Readable:
    return _BlockStream(_deflate64_blocks(source))


def open_lz4(source: Readable) -> Readable:
    stream: Readable = pa.CompressedInputStream(pa.PythonFile(_AsFile(source), "r"), "lz4")
    return stream


def open_snappy(source: Readable) -> Readable:
    """Opens Snappy's standard format of frames."""
    return _BlockStream(_snappy_blocks(source))


def open_java_snappy(source: Readable) -> Readable:
    """Opens what snappy-java's own stream writes, and so Kafka Connect and older Spark."""
    return _BlockStream(_java_snappy_blocks(source))


def open_hadoop_blocks(source: Readable) -> Readable:
    """Opens Hadoop's blocks of Snappy or LZ4, which only their content tells apart."""
    return _BlockStream(_hadoop_blocks(source))


def _deflate64_blocks(source: Readable) -> Iterator[bytes]:
    import inflate64

    inflater = inflate64.Inflater()
    # The library never lets go of what it is given, so it gets one buffer again and again.
    buffer = bytearray(_DEFLATE64_INPUT_BYTES)
    while data := read_fully(source, len(buffer)):
        if len(data) < len(buffer):
            yield inflater.inflate(data)
        else:
            buffer[:] = data
            yield inflater.inflate(buffer)


def _snappy_blocks(source: Readable) -> Iterator[Any]:
    while header := read_fully(source, 4):
        if len(header) < 4:
            raise EOFError
        chunk = _read_exactly(source, int.from_bytes(header[1:], "little"))
        yield cramjam.snappy.decompress(_SNAPPY_START + header + chunk)


def _java_snappy_blocks(source: Readable) -> Iterator[Any]:
    while size := read_fully(source, 4):
        if size == b"\x82SNA":  # A header of 16 bytes. Joined files have several.
            _read_exactly(source, 12)
        else:
            yield _raw_snappy(_read_exactly(source, _big_endian_size(size)))


def _hadoop_blocks(source: Readable) -> Iterator[Any]:
    while size := read_fully(source, 4):
        left = _big_endian_size(size)
        while left > 0:
            data = _read_exactly(source, _big_endian_size(_read_exactly(source, 4)))
            try:
                block = _raw_snappy(data)
            except (cramjam.DecompressionError, ValueError):
                block = bytearray(min(left, 256 * len(data), LONGEST_RECORD_BYTES))
                del block[cramjam.lz4.decompress_block_into(data, block, len(block)) :]
            if not 0 < len(block) <= left:
                raise ValueError("a block has another size than it states")
            left -= len(block)
            yield block


def is_hadoop_blocks(start: bytes) -> bool:
    """Whether a file starts as Hadoop's blocks do.

    They have no mark. They start with the unpacked size of a block and the packed size of its first
    piece, and no text begins with two such sizes.
    """
    if len(start) < 9 or start[0] > 7 or start[4]:
        return start == bytes(4)  # An empty file.
    block_size, piece_size = struct.unpack(">II", start[:8])
    # A piece of Snappy starts with its unpacked size, as a varint.
    varint_bytes = next((at for at, byte in enumerate(start[8:13]) if byte < 0x80), 5) + 1
    varint = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(start[8 : 8 + varint_bytes]))
    is_plausible = 0 < piece_size <= block_size * 7 // 6 + 32 and start[8] > 0
    return is_plausible and (start[5] < 9 or varint == block_size)


def _raw_snappy(data: bytes) -> Any:
    if cramjam.snappy.decompress_raw_len(data) > LONGEST_RECORD_BYTES:
        raise ValueError("a block is too large")
    return cramjam.snappy.decompress_raw(data)


def _big_endian_size(data: bytes) -> int:
    if len(data) < 4:
        raise EOFError
    return int.from_bytes(data)


def _read_exactly(source: Readable, size: int) -> bytes:
    if size > LONGEST_RECORD_BYTES:
        raise ValueError("a block is too large")
    data = read_fully(source, size)
    if len(data) < size:
        raise EOFError
    return data
