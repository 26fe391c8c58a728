"""A row's place in its batch's load order: the rank of its piece, then its number there.

It also lets a task reject, with its original text, a record that only Spark could find wanting.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from icefeed.formats.plan import Reject
from icefeed.formats.rows.fitting import Part
from icefeed.schema.text import BadRow

POSITION = "_icefeed_position"
ROW_BITS = 36


@dataclass(frozen=True)
class RefusedRows:
    field: str | None
    reason: str
    code: str
    positions: bytes
    """Packed, as there may be millions."""

    def __len__(self) -> int:
        return len(self.positions) // 8

    def by_rank(self) -> dict[int, int]:
        """How many of them each piece has."""
        ranks, counts = np.unique(
            np.frombuffer(self.positions, np.int64) >> ROW_BITS, return_counts=True
        )
        return dict(zip(ranks.tolist(), counts.tolist(), strict=True))


class Numberer:
    def __init__(self, rank: int, refusals: Sequence[RefusedRows]) -> None:
        self._next = rank << ROW_BITS
        self._causes: dict[int, BadRow] = {}
        for refusal in refusals:
            positions = np.frombuffer(refusal.positions, np.int64)
            own = positions[positions >> ROW_BITS == rank].tolist()
            self._causes |= dict.fromkeys(own, BadRow(refusal.field, refusal.reason, refusal.code))

    def number(self, part: Part) -> None:
        """Refused rows keep their numbers, so a second reading gives the others the same."""
        positions = range(self._next, self._next + part.rows.num_rows)
        self._next, part.positions = positions.stop, positions
        if not self._causes:
            return
        assert part.record
        causes = list(map(self._causes.get, positions))
        refused = [Reject(part.record(row), why) for row, why in enumerate(causes) if why]
        part.rejects = sorted(part.rejects + refused, key=lambda reject: reject.record.line)
        part.rows = part.rows.filter(np.array([why is None for why in causes], bool))
        part.positions = [position for position in positions if position not in self._causes]
