"""Reads files again until the schema holds their fields, and no more of their records are refused.

A load (`feed/stage.py`) and a preview (`commands/preview.py`) both run this loop, so they read
again for the same reasons and in the same order. They differ only in what each step touches.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Generic, TypeVar

from icefeed.feed.schema.columns import Columns
from icefeed.formats.plan import Policy, ReadPlan
from icefeed.schema.types import Struct
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import FileResult

_Output = TypeVar("_Output")


class ReadLoop(ABC, Generic[_Output]):
    """Makes passes over the same files until one needs no other, and returns that one's output.

    Another pass follows if the files bring new fields, if `transform.python` gives new columns,
    or if a step after the reading refuses records. That pass rejects them with their original text.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def run(self) -> _Output:
        # A refusal names rows by position. In another schema other rows fit, so positions differ.
        refusals_by_schema: dict[Struct, list[RefusedRows]] = defaultdict(list)
        while True:
            plan = self._plan_pass()
            refusals = refusals_by_schema[Struct((*plan.schema.fields, *plan.row_schema.fields))]
            results = self._read(plan, refusals)
            if not self._grow_schema(results, plan.policy):
                output = self._finish(results, refusals)
                if output is not None:
                    return output
            self._discard_pass()

    def _grow_schema(self, results: Sequence[FileResult], policy: Policy) -> bool:
        """Adds the fields and computed columns that a pass found. Returns whether any was new."""
        if policy.new_fields == "add" or policy.awaited:
            only = None if policy.new_fields == "add" else policy.awaited
            if self._add_fields(results, only):
                return True
        if self._columns.learn(result.computed for result in results):
            self._add_computed_columns()
            return True
        return False

    @abstractmethod
    def _plan_pass(self) -> ReadPlan:
        """Returns how the next pass reads the files, given the schema as it has grown so far."""

    @abstractmethod
    def _read(self, plan: ReadPlan, refusals: list[RefusedRows]) -> list[FileResult]:
        """Reads the files, rejects the refused records, and holds the rows for `_finish`."""

    @abstractmethod
    def _add_fields(self, results: Sequence[FileResult], only: Collection[str] | None) -> bool:
        """Adds the fields and wider types that the files ask for. Returns whether there were any.

        With `only`, just the awaited fields of those names are added.
        """

    @abstractmethod
    def _finish(self, results: list[FileResult], refusals: list[RefusedRows]) -> _Output | None:
        """Turns the rows that were read into the output, or returns None to ask for another pass.

        The records that the next pass is to reject are appended to `refusals`.
        """

    def _add_computed_columns(self) -> None:
        """Stores the new columns of `transform.python`, if there is a table to store them in."""

    def _discard_pass(self) -> None:
        """Frees what a pass holds, before the next one starts."""
