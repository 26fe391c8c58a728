"""Lets pyiceberg read the manifests that Java has compressed with snappy."""

import zlib

import cramjam
from pyiceberg.avro.codecs import KNOWN_CODECS
from pyiceberg.avro.codecs.codec import Codec
from typing_extensions import override

_CHECKSUM_BYTES = 4


class _Snappy(Codec):
    """Avro's snappy: a raw block, and then the CRC-32 of its content."""

    @staticmethod
    @override
    def compress(data: bytes) -> tuple[bytes, int]:
        block = bytes(cramjam.snappy.compress_raw(data)) + _checksum(data)
        return block, len(block)

    @staticmethod
    @override
    def decompress(data: bytes) -> bytes:
        content = bytes(cramjam.snappy.decompress_raw(data[:-_CHECKSUM_BYTES]))
        if _checksum(content) != data[-_CHECKSUM_BYTES:]:
            raise ValueError("A block of an Avro file does not match its checksum.")
        return content


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def add_snappy() -> None:
    """Replaces pyiceberg's own codec, which needs a package that icefeed does not install."""
    KNOWN_CODECS["snappy"] = _Snappy
