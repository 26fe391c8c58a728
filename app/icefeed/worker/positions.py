"""Gives each row a position in its batch: the rank of its piece, then its number in that piece.

Positions give the load order. They also let a later step, such as the config's SQL, refuse a row:
the next reading finds the record at that position, and rejects it with its original text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from icefeed.formats.plan import Reject
from icefeed.formats.rows.fitting import Part
from icefeed.schema.causes import BadRow

POSITION = "_icefeed_position"
IS_DELETE = "_icefeed_deletes"
"""The column of a merge's records that says whether a record deletes its row."""
ROW_BITS = 36
"""How many of a position's low bits hold the row's number. The others hold the piece's rank."""


@dataclass(frozen=True)
class RefusedRows:
    """Rows that a step after the reading has refused, all for the same reason."""

    field: str | None
    reason: str
    code: str
    positions: bytes
    """The rows' positions, packed as int64 since there may be millions."""

    def __len__(self) -> int:
        return len(self.positions) // 8

    def by_rank(self) -> dict[int, int]:
        """Returns how many of the rows each piece has, by the piece's rank."""
        ranks, counts = np.unique(
            np.frombuffer(self.positions, np.int64) >> ROW_BITS, return_counts=True
        )
        return dict(zip(ranks.tolist(), counts.tolist(), strict=True))


class Numberer:
    """Numbers the rows of one piece as it is read, and turns the refused ones into rejects."""

    def __init__(self, rank: int, refusals: Sequence[RefusedRows]) -> None:
        self._next = rank << ROW_BITS
        self._causes: dict[int, BadRow] = {}
        for refusal in refusals:
            positions = np.frombuffer(refusal.positions, np.int64)
            in_piece = positions[positions >> ROW_BITS == rank].tolist()
            cause = BadRow(refusal.field, refusal.reason, refusal.code)
            self._causes |= dict.fromkeys(in_piece, cause)

    def number(self, part: Part) -> None:
        """Sets the part's positions, and moves its refused rows to its rejects.

        Refused rows use up their numbers, so a second reading gives the other rows the same ones.
        """
        positions = range(self._next, self._next + part.rows.num_rows)
        self._next = positions.stop
        part.positions = positions
        if not self._causes:
            return
        causes = {row: why for row, why in enumerate(map(self._causes.get, positions)) if why}
        is_kept = np.ones(len(positions), bool)
        is_kept[list(causes)] = False
        leave_out(part, is_kept, causes)
        part.rows = part.rows.filter(is_kept)


def leave_out(part: Part, is_kept: NDArray[np.bool_], causes: Mapping[int, BadRow]) -> None:
    """Has a part's positions and originals follow its kept rows, and rejects those with a cause.

    It is left to the caller to filter the rows themselves.
    """
    if is_kept.all():
        return
    record = part.record
    assert record
    rejects = [Reject(record(row), causes[row]) for row in sorted(causes)]
    part.rejects = sorted(part.rejects + rejects, key=lambda reject: reject.record.line)
    part.positions = list(compress(part.positions, is_kept.tolist()))
    kept = np.flatnonzero(is_kept)
    part.record = lambda row: record(int(kept[row]))
