"""The 128-bit hashes by which the index knows a file. The ledger stores them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa

from icefeed.ledger.keyset import Keys, keys_from_bytes
from icefeed.storage.files import SourceFile

KEY_COLUMNS = ("path_key", "name_key", "version_key")
_KEY_BYTES = 16


# A batch asks for the keys of its files at several steps.
@lru_cache(2**15)
def hash_key(text: str) -> bytes:
    """Returns the hash of a path, a name or a version, as the ledger stores it."""
    return hashlib.sha256(text.encode("utf-8", "surrogateescape")).digest()[:_KEY_BYTES]


@dataclass(frozen=True)
class FileKeys:
    """The hashes of several files' paths, names and versions, with a row for each file.

    The XOR of two keys stands for the pair, such as a version of a path.
    """

    path: Keys
    name: Keys
    version: Keys

    @property
    def file(self) -> Keys:
        """The keys that each identify one version of one path."""
        return self.path ^ self.version

    @classmethod
    def of(cls, files: Sequence[SourceFile]) -> "FileKeys":
        return cls(
            hash_keys([file.url for file in files]),
            hash_keys([file.name for file in files]),
            hash_keys([file.version for file in files]),
        )

    @classmethod
    def stored(cls, rows: pa.Table | pa.RecordBatch) -> "FileKeys":
        """Returns the keys that these rows of the ledger hold."""
        return cls(*(unpacked_keys(rows[column]) for column in KEY_COLUMNS))


def hash_keys(texts: Iterable[str]) -> Keys:
    return keys_from_bytes(b"".join(map(hash_key, texts)))


def unpacked_keys(column: pa.Array | pa.ChunkedArray) -> Keys:
    fixed = pa.chunked_array(column.cast(pa.binary(_KEY_BYTES))).combine_chunks()
    if not len(fixed):
        return keys_from_bytes(b"")
    return keys_from_bytes(memoryview(fixed.buffers()[1]))[fixed.offset :][: len(fixed)]
