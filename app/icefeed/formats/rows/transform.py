"""Runs `transform.python` on conformed rows, and rejects those on which it raises."""

import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from icefeed.errors import ConfigError
from icefeed.formats.plan import Findings, ReadPlan, Reject
from icefeed.formats.rows.fitting import Part
from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.conform import Conformer
from icefeed.schema.infer import merged_struct
from icefeed.schema.own_columns import OF_CHANGES
from icefeed.schema.rescue import RESCUED
from icefeed.schema.typed import table_type
from icefeed.schema.types import Field, Struct, arrow_schema, folded, plain_arrow

Function = Callable[[pa.RecordBatch], Any]


def resolved(function: str | Function) -> Function:
    try:
        found = pkgutil.resolve_name(function) if isinstance(function, str) else function
    except (ImportError, AttributeError) as error:
        raise ConfigError.at(
            "transform.python",
            f"{error}. Install the module, or put its folder on PYTHONPATH, on every machine.",
        ) from error
    if not callable(found):
        raise ConfigError.at("transform.python", f"{function} is not a function. Name one.")
    return found


class Transformer:
    """The function sees the fields that files fill. Its result is conformed like a typed file."""

    def __init__(self, plan: ReadPlan) -> None:
        assert plan.transform
        self._transform = plan.transform
        self._function = resolved(plan.transform.function)
        own = tuple(field for field in plan.schema.fed if field.name not in OF_CHANGES)
        self._given = pa.schema(plain_arrow(Struct(own)))
        self._conformer = Conformer(plan.zone, set(), refuses_unknown=False)

    def apply(self, part: Part, found: Findings) -> None:
        record = part.record
        assert record
        batches = [pa.RecordBatch.from_pylist([], arrow_schema(self._transform.schema))]
        kept: list[int] = []
        for rows, result in self._results(part.rows, range(part.rows.num_rows)):
            if isinstance(result, Exception):
                reason = (
                    f"transform.python raised {type(result).__name__}: {quote_content(str(result))}"
                )
                causes = {0: BadRow(None, reason, RejectCode.PYTHON_ERROR)}
            else:
                conformed, causes = self._conformed(
                    result, part.rows[rows.start : rows.stop], found
                )
                batches.append(conformed)
            part.rejects += (Reject(record(rows[index]), why) for index, why in causes.items())
            kept += (row for index, row in enumerate(rows) if index not in causes)
        part.rows, part.record = pa.concat_batches(batches), lambda row: record(kept[row])

    def all_or_none(self, rows: pa.RecordBatch) -> pa.RecordBatch | None:
        """For the rows of several files: None if any needs a reject, a note or a new column."""
        if isinstance(result := self._call(rows), Exception):
            return None
        conformed, causes = self._conformed(result, rows, found := Findings())
        return None if causes or found.notes or found.computed else conformed

    def _results(
        self, batch: pa.RecordBatch, rows: range
    ) -> Iterator[tuple[range, pa.RecordBatch | Exception]]:
        """Halves the rows until each that raises stands alone."""
        if not rows:
            return
        result = self._call(batch[rows.start : rows.stop])
        if isinstance(result, Exception) and len(rows) > 1:
            yield from self._results(batch, rows[: len(rows) // 2])
            yield from self._results(batch, rows[len(rows) // 2 :])
        else:
            yield rows, result

    def _call(self, rows: pa.RecordBatch) -> pa.RecordBatch | Exception:
        given = rows.select(self._given.names).cast(self._given)
        try:
            result = self._function(given)
        except Exception as error:  # noqa: BLE001
            return error
        if isinstance(result, pa.Table) and result.num_rows:
            result = pa.concat_batches(result.to_batches())
        if not isinstance(result, pa.RecordBatch | pa.Table):
            mistake = f"gave a {type(result).__name__}. Return a pyarrow.RecordBatch"
        elif result.num_rows != rows.num_rows:
            mistake = (
                f"gave {result.num_rows:,} rows for {rows.num_rows:,}. Return one for each; "
                "transform.where leaves rows out"
            )
        elif twice := [n for n, k in Counter(map(folded, result.column_names)).items() if k > 1]:
            mistake = f"gave two columns named {twice[0]!r}. Replace the first with set_column"
        else:
            return result
        raise ConfigError.at("transform.python", f"it {mistake}.")

    def _conformed(
        self, result: pa.RecordBatch, rows: pa.RecordBatch, found: Findings
    ) -> tuple[pa.RecordBatch, dict[int, BadRow]]:
        known = found.computed or self._transform.columns
        columns = Struct(tuple(Field(f.name, table_type(f.type)) for f in result.schema))
        if (wider := merged_struct(known, columns)) != known:
            found.computed = wider
        carried = {n: rows[n] for n in rows.column_names if n in (RESCUED.name, *OF_CHANGES)}
        conformed = self._conformer.conform(result, self._transform.schema, carried)
        while self._conformer.cut:
            found.note_times_cut(self._conformer.cut.popitem()[0])
        return conformed.rows, conformed.causes
