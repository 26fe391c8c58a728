"""Reads a task's pieces in order: runs of small files together, and the rest one by one."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa
import xxhash

from icefeed.formats.bundles import LARGEST_FILE_BYTES, BundleReader, SmallFile, can_be_bundled
from icefeed.formats.bytes import streams
from icefeed.formats.declared import checking_md5
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.fitting import Part
from icefeed.formats.rows.transform import Transformer
from icefeed.storage.store import Store
from icefeed.worker.fetching import Opener, content_of, prefetching
from icefeed.worker.positions import ROW_BITS, RefusedRows
from icefeed.worker.reading import read_piece
from icefeed.worker.receipts import FILE_FAULTS, PieceReceipt, result_of

Read = tuple[list[PieceReceipt], Iterator[Part]]
"""Several receipts share a single part without rejects, which has their rows in order."""

# A bundle that is refused is cut in this many parts, until the file to blame stands alone.
_FAN_OUT = 8


@dataclass(frozen=True)
class _Waiting:
    piece: Piece
    content: bytes
    file: SmallFile


class Bundler:
    def __init__(self, plan: ReadPlan, refusals: Sequence[RefusedRows]) -> None:
        self._plan = plan
        self._refusals = refusals
        self._reader = Reader(plan)
        is_allowed = can_be_bundled(plan.options) and not refusals
        self._bundles = BundleReader(plan) if is_allowed else None
        self._transformer = Transformer(plan) if plan.transform else None
        self._waiting: list[_Waiting] = []
        self._waiting_bytes = 0

    def read(self, pieces: Sequence[Piece], store: Store) -> Iterator[Read]:
        for piece, opener in prefetching(pieces, store):
            alone = self._unless_bundled(piece, opener)
            if alone or self._waiting_bytes >= streams.BLOCK_BYTES:
                yield from self._flushed()
            if alone:
                yield alone
        yield from self._flushed()

    def _unless_bundled(self, piece: Piece, opener: Opener) -> Read | None:
        is_ordinary = piece.end is None and not (piece.stored or piece.file.declared)
        if not (self._bundles and is_ordinary) or piece.size > LARGEST_FILE_BYTES:
            return self._alone(piece, opener)
        try:
            content = content_of(piece, opener)
        except FILE_FAULTS as fault:
            return [PieceReceipt(piece, failure=result_of(piece.file, fault))], iter(())
        if (file := self._bundles.small_file(piece.file.url, content)) is None:
            return self._alone(piece, partial(io.BytesIO, content))
        self._waiting.append(_Waiting(piece, content, file))
        self._waiting_bytes += len(file.text)
        return None

    def _flushed(self) -> Iterator[Read]:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return self._together(waiting)

    def _together(self, run: list[_Waiting]) -> Iterator[Read]:
        if len(run) < 2 or not self._bundles:
            yield from (self._alone(one.piece, partial(io.BytesIO, one.content)) for one in run)
        elif (rows := self._rows(self._bundles, run)) is None:
            step = -(-len(run) // _FAN_OUT)
            for start in range(0, len(run), step):
                yield from self._together(run[start : start + step])
        else:
            receipts = [
                PieceReceipt(one.piece, one.file.found, one.file.lines, has_output=True)
                for one in run
            ]
            for receipt, one in zip(receipts, run, strict=True):
                receipt.checksum = xxhash.xxh3_128_hexdigest(one.content)
                receipt.limit_unknown_fields()
            yield receipts, iter([Part(rows, [], None, positions=_positions(run))])

    def _rows(self, bundles: BundleReader, run: list[_Waiting]) -> pa.RecordBatch | None:
        rows = bundles.rows([one.file for one in run])
        return self._transformer.all_or_none(rows) if rows and self._transformer else rows

    def _alone(self, piece: Piece, opener: Opener) -> Read:
        md5 = piece.file.declared.md5 if piece.file.declared else None
        if md5 and md5 != piece.file.etag and not piece.stored:
            opener = partial(checking_md5, opener, md5)
        receipt, parts = read_piece(piece, opener, self._reader, self._plan, self._refusals)
        return [receipt], parts


def _positions(run: list[_Waiting]) -> list[int]:
    firsts = ((one.piece.rank << ROW_BITS, one.file.lines) for one in run)
    return list(chain.from_iterable(range(first, first + lines) for first, lines in firsts))
