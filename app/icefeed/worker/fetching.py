"""Fetches small objects ahead, since waiting for a store takes longer than parsing them."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

from icefeed.config.schemes import cloud_of
from icefeed.formats.bytes.streams import read_fully
from icefeed.formats.reader import Piece
from icefeed.storage.store import Readable, Store

Opener = Callable[[], AbstractContextManager[Readable]]

_PREFETCHED_FILES = 16
_LARGEST_PREFETCHED_BYTES = 4 * 1024**2


def prefetching(pieces: Sequence[Piece], store: Store) -> Iterator[tuple[Piece, Opener]]:
    def fetch(piece: Piece) -> AbstractContextManager[Readable]:
        return io.BytesIO(content_of(piece, partial(store.open, piece.file)))

    ahead: deque[tuple[Piece, Opener]] = deque()
    with ThreadPoolExecutor(_PREFETCHED_FILES) as pool:
        for piece in pieces:
            if not piece.reads_file:
                ahead.append((piece, io.BytesIO))
            elif (
                cloud_of(piece.file.url)
                and piece.end is None
                and piece.size <= _LARGEST_PREFETCHED_BYTES
            ):
                ahead.append((piece, pool.submit(fetch, piece).result))
            else:
                ahead.append((piece, partial(store.open, piece.file, piece.offset)))
            if len(ahead) > _PREFETCHED_FILES:
                yield ahead.popleft()
        yield from ahead


def content_of(whole_file: Piece, opener: Opener) -> bytes:
    with opener() as stream:
        return read_fully(stream, whole_file.size + 1)
