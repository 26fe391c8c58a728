"""Reads a piece of a file. A fault of the file goes into the receipt, and is not raised."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icefeed.formats.changes.key_changes import without_needless_rejects
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.fitting import Part
from icefeed.schema.types import Struct
from icefeed.storage.store import Stores
from icefeed.worker.conditions import RowConditions
from icefeed.worker.erased import drop_erased_rejects, drop_erased_rescues
from icefeed.worker.fetching import Opener
from icefeed.worker.positions import Numberer, RefusedRows, leave_out
from icefeed.worker.receipts import (
    FILE_FAULTS,
    Outcome,
    PieceReceipt,
    add_counts,
    combine_pieces,
    describe_reject,
    unreadable_result,
)
from icefeed.worker.stamps import Stamper

# Output is held back up to this size, so that most files that fail have written nothing.
_HELD_BYTES = 16 * 1024**2
# What a reject costs in memory, besides its text.
_REJECT_BYTES = 500
# An archive of small members gives a part for each, whose columns cost more than their values.
_COLUMN_BYTES = 1000


class RowSteps(NamedTuple):
    """What is done to a reader's records before they are handed on, in this order."""

    refusals: Sequence[RefusedRows] = ()
    stamper: Stamper | None = None
    conditions: RowConditions | None = None


NO_STEPS = RowSteps()


def read_piece(
    piece: Piece,
    opener: Opener,
    reader: Reader,
    plan: ReadPlan,
    steps: RowSteps = NO_STEPS,
) -> tuple[PieceReceipt, Iterator[Part]]:
    """Returns the piece's receipt, and an iterator that reads its rows and rejects in parts.

    The receipt is complete once the parts are used up. If it has failed, they must be dropped.
    """
    receipt = PieceReceipt(piece)
    return receipt, _read_parts(reader, opener, receipt, plan, steps)


def _read_parts(
    reader: Reader, opener: Opener, receipt: PieceReceipt, plan: ReadPlan, steps: RowSteps
) -> Iterator[Part]:
    piece = receipt.piece
    numberer = Numberer(piece.rank, steps.refusals)
    held: list[Part] = []
    held_bytes = 0
    try:
        with opener() as stream:
            for part in reader.parts(piece, stream, receipt.findings):
                numberer.number(part)
                drop_erased_rescues(part, plan, receipt)
                if steps.stamper:
                    part.rows = steps.stamper.stamp(part.rows, [piece.file], [len(part.rows)])
                if steps.conditions:
                    _apply_conditions(steps.conditions, part, receipt)
                part.rejects = without_needless_rejects(part.rejects)
                drop_erased_rejects(part, plan, receipt)
                part.record = None  # A part that is held must not keep its text alive.
                receipt.count(part)
                held.append(part)
                held_bytes += _bytes_in_memory(part)
                if held_bytes > _HELD_BYTES:
                    receipt.has_output = True
                    yield from held
                    held = []
    except FILE_FAULTS as fault:
        receipt.failure = unreadable_result(piece.file, fault)
    except Exception as error:
        error.add_note(f"while reading {piece.file.url!r}")
        raise
    else:
        # Of a file in several pieces, only the driver can tell whether it loads.
        if piece.end is not None or combine_pieces([receipt], plan).outcome == Outcome.LOADED:
            receipt.has_output = True
            yield from held


def _apply_conditions(conditions: RowConditions, part: Part, receipt: PieceReceipt) -> None:
    verdict = conditions.judge(part.rows)
    verdict.count(receipt)
    add_counts(receipt.refused_codes, Counter(cause.code for cause in verdict.causes.values()))
    leave_out(part, verdict.is_kept, verdict.causes)
    part.rows = conditions.rows(part.rows, verdict)


def _bytes_in_memory(part: Part) -> int:
    rows: int = part.rows.get_total_buffer_size() + part.rows.num_columns * _COLUMN_BYTES
    return rows + sum(len(reject.record.text) + _REJECT_BYTES for reject in part.rejects)


def try_transform(plan: ReadPlan, stores: Stores, piece: Piece) -> tuple[Struct | None, str | None]:
    """Runs `transform.python` on a piece until a row shows which columns the function gives.

    Returns those columns, if any row has shown them, and the first error that it met.
    """
    findings = Findings()
    error = None
    try:
        opened = (
            stores(piece.file.url).open(piece.file, piece.offset)
            if piece.reads_file
            else io.BytesIO()
        )
        with opened as stream:
            for part in Reader(plan).parts(piece, stream, findings):
                if findings.computed:
                    break
                if part.rejects and not error:
                    error = describe_reject(part.rejects[0])
    except FILE_FAULTS as fault:
        error = str(fault)
    return findings.computed, error
