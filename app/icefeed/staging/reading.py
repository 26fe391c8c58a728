"""Reads pieces of files, turning a file's own faults into its receipt."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

from icefeed.formats.fitting import Part
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.streams import read_fully
from icefeed.staging.positions import Numberer, Refusal
from icefeed.staging.receipts import FILE_FAULTS, Outcome, PieceReceipt, combine, result_of
from icefeed.storage.files import is_s3
from icefeed.storage.store import Readable, Store

_Opener = Callable[[], AbstractContextManager[Readable]]

# Output is held back up to this size, so that most files that fail have written nothing.
_HELD_BYTES = 16 * 1024**2
_PREFETCHED_FILES = 16
_LARGEST_PREFETCHED_BYTES = 4 * 1024**2


def read_pieces(
    pieces: Sequence[Piece], plan: ReadPlan, store: Store, refusals: Sequence[Refusal] = ()
) -> Iterator[tuple[PieceReceipt, Iterator[Part]]]:
    """A receipt is complete once its parts are used up. If it failed, they must be dropped."""
    reader = Reader(plan)
    for piece, opener in _prefetching(pieces, store):
        receipt = PieceReceipt(piece)
        yield receipt, _parts(reader, opener, receipt, plan, Numberer(piece.rank, refusals))


def _parts(
    reader: Reader, opener: _Opener, receipt: PieceReceipt, plan: ReadPlan, numberer: Numberer
) -> Iterator[Part]:
    piece = receipt.piece
    held: list[Part] = []
    held_bytes = 0
    try:
        with opener() as stream:
            for part in reader.parts(piece, stream, receipt.found):
                numberer.number(part)
                part.record = None  # A part that is held must not keep its text alive.
                receipt.count(part)
                held.append(part)
                held_bytes += part.rows.get_total_buffer_size()
                held_bytes += sum(len(reject.record.text) for reject in part.rejects)
                if held_bytes > _HELD_BYTES:
                    receipt.has_output = True
                    yield from held
                    held = []
    except FILE_FAULTS as fault:
        receipt.failure = result_of(piece.file, fault)
    except Exception as error:
        error.add_note(f"while reading {piece.file.url!r}")
        raise
    else:
        if piece.end is not None or combine([receipt], plan).outcome == Outcome.LOADED:
            receipt.has_output = True
            yield from held


def _prefetching(pieces: Sequence[Piece], store: Store) -> Iterator[tuple[Piece, _Opener]]:
    """Small objects are fetched ahead, since waiting for S3 takes longer than parsing them."""

    def fetch(piece: Piece) -> AbstractContextManager[Readable]:
        with store.open(piece.file) as stream:
            return io.BytesIO(read_fully(stream, piece.size + 1))

    ahead: deque[tuple[Piece, _Opener]] = deque()
    with ThreadPoolExecutor(_PREFETCHED_FILES) as pool:
        for piece in pieces:
            if piece.file.size == 0:
                ahead.append((piece, io.BytesIO))
            elif (
                is_s3(piece.file.url)
                and piece.end is None
                and piece.size <= _LARGEST_PREFETCHED_BYTES
            ):
                ahead.append((piece, pool.submit(fetch, piece).result))
            else:
                ahead.append((piece, partial(store.open, piece.file, piece.offset)))
            if len(ahead) > _PREFETCHED_FILES:
                yield ahead.popleft()
        yield from ahead
