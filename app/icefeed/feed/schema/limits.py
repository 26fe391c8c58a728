"""What a table and its merge ask of a record, beyond values that fit their types."""

from collections.abc import Iterator

from icefeed.conditions.expressions import ColumnValue, IsNan, IsNull
from icefeed.config.settings import Settings
from icefeed.schema.causes import RejectCode
from icefeed.schema.types import DOUBLE, FLOAT, Struct
from icefeed.worker.conditions import BATCH, RowLimit

_REQUIRED = "a value is required"


def row_limits(settings: Settings, given: Struct, table: Struct) -> Iterator[RowLimit]:
    """Yields the limits on keys, NOT NULL columns and `order_by`, for rows with these columns."""
    destination = settings.destination
    keys = [table.find(key) for key in destination.keys]
    # A change's soft delete needs values only if its row is new, which the merge finds out.
    deletes_need_values = destination.soft_delete and not settings.source.changes
    for field in given.fields:
        column = table.find(field.name)
        if column is None or not (column in keys or column.required):
            continue
        if field.required:  # It was checked as it was read.
            continue
        yield RowLimit(
            IsNull(ColumnValue(BATCH, (field.name,))),
            column.name,
            _REQUIRED,
            RejectCode.REQUIRED,
            spares_deletes=column not in keys and not deletes_need_values,
        )
    yield from _order_limits(settings, given)


def _order_limits(settings: Settings, given: Struct) -> Iterator[RowLimit]:
    """Yields limits for the values of `order_by` that cannot be ordered."""
    order_by = settings.destination.order_by
    fields = given.path_to(order_by) if order_by else None
    if not fields:
        return
    order = ColumnValue(BATCH, tuple(field.name for field in fields))
    name = ".".join(order.path)
    if fields[-1].type in (FLOAT, DOUBLE):
        reason = "NaN would outrank every later record"
        yield RowLimit(IsNan(order), name, reason, RejectCode.BAD_VALUE)
    # A rescued null would pass for the oldest time, and a version must begin at some time.
    if settings.source.bad_rows == "rescue" or settings.destination.mode == "history":
        reason = "destination.order_by needs a value that fits"
        yield RowLimit(IsNull(order), name, reason, RejectCode.REQUIRED)
