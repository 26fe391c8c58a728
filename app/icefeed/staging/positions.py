"""A row's place in its batch's load order: the rank of its piece, then its number there.

It also lets a task reject, with its original text, a record that only Spark could find wanting.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from icefeed.formats.fitting import Part
from icefeed.formats.plan import Reject
from icefeed.schema.text import Misfit

POSITION = "_icefeed_position"
ROW_BITS = 36


@dataclass(frozen=True)
class Refusal:
    field: str | None
    reason: str
    code: str
    positions: bytes
    """Packed, as there may be millions."""

    def __len__(self) -> int:
        return len(self.positions) // 8


class Numberer:
    def __init__(self, rank: int, refusals: Sequence[Refusal]) -> None:
        self._next = rank << ROW_BITS
        self._misfits: dict[int, Misfit] = {}
        for refusal in refusals:
            positions = np.frombuffer(refusal.positions, np.int64)
            own = positions[positions >> ROW_BITS == rank].tolist()
            self._misfits |= dict.fromkeys(own, Misfit(refusal.field, refusal.reason, refusal.code))

    def number(self, part: Part) -> None:
        """Refused rows keep their numbers, so a second reading gives the others the same."""
        positions = range(self._next, self._next + part.rows.num_rows)
        self._next, part.positions = positions.stop, positions
        if not self._misfits:
            return
        assert part.record
        misfits = list(map(self._misfits.get, positions))
        refused = [Reject(part.record(row), why) for row, why in enumerate(misfits) if why]
        part.rejects = sorted(part.rejects + refused, key=lambda reject: reject.record.line)
        part.rows = part.rows.filter(np.array([why is None for why in misfits], bool))
        part.positions = [position for position in positions if position not in self._misfits]
