"""Answers a merge's questions by an `update_when` that is a simple condition."""

from dataclasses import dataclass

from icefeed.conditions.expressions import Expression
from icefeed.merge.arrays import Flags
from icefeed.merge.change import Question

OLD = "old"
NEW = "new"


@dataclass(frozen=True)
class SimpleUpdateWhen:
    """An `UpdateWhen` that can be sent to the workers."""

    condition: Expression

    def __call__(self, question: Question) -> Flags:
        return self.condition.is_true({OLD: question.old, NEW: question.new})
