"""Reads pieces of files, turning a file's own faults into its receipt."""

import io
from collections.abc import Iterator, Sequence

from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.fitting import Part
from icefeed.schema.types import Struct
from icefeed.storage.store import Stores
from icefeed.worker.fetching import Opener
from icefeed.worker.positions import Numberer, RefusedRows
from icefeed.worker.receipts import (
    FILE_FAULTS,
    Outcome,
    PieceReceipt,
    combine,
    described,
    result_of,
)

# Output is held back up to this size, so that most files that fail have written nothing.
_HELD_BYTES = 16 * 1024**2
_REJECT_BYTES = 500
# An archive of small members gives a part for each, whose columns cost more than their values.
_COLUMN_BYTES = 1000


def read_piece(
    piece: Piece,
    opener: Opener,
    reader: Reader,
    plan: ReadPlan,
    refusals: Sequence[RefusedRows] = (),
) -> tuple[PieceReceipt, Iterator[Part]]:
    """The receipt is complete once the parts are used up. If it failed, they must be dropped."""
    receipt = PieceReceipt(piece)
    return receipt, _parts(reader, opener, receipt, plan, Numberer(piece.rank, refusals))


def _parts(
    reader: Reader, opener: Opener, receipt: PieceReceipt, plan: ReadPlan, numberer: Numberer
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
                held_bytes += part.rows.num_columns * _COLUMN_BYTES
                held_bytes += sum(len(one.record.text) + _REJECT_BYTES for one in part.rejects)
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


def try_transform(plan: ReadPlan, stores: Stores, piece: Piece) -> tuple[Struct | None, str | None]:
    """The function's columns, as soon as a row shows them; or why none does."""
    found, why = Findings(), None
    try:
        opened = (
            stores(piece.file.url).open(piece.file, piece.offset)
            if piece.reads_file
            else io.BytesIO()
        )
        with opened as stream:
            for part in Reader(plan).parts(piece, stream, found):
                if found.computed:
                    break
                why = why or next(map(described, part.rejects), None)
    except FILE_FAULTS as fault:
        why = str(fault)
    return found.computed, why
