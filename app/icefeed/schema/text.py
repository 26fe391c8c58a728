"""Values on their way from a file: text, marked with what kind of value it was."""

from datetime import UTC, datetime

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_LONGEST_SHOWN = 60


class Number(str):
    """A number as it was written."""


class Cell(str):
    """Text that has no type of its own, as in CSV or a folder's name."""


class Blob(str):
    """Bytes, as base64."""


class Doubtful(Cell):
    """A cell that has two readings, so that no field may take it."""

    reason: str


class Unfit(ValueError):
    """The value cannot be stored without loss. The message completes "<value> ..."."""


class Misfit(Exception):
    """Why a row is rejected. `field` is None when the fault is the whole row's."""

    def __init__(self, field: str | None, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason


class Stray(Misfit):
    """The row has a value outside the schema."""

    def __init__(self, field: str) -> None:
        super().__init__(field, "the field is not in the schema (source.new_fields)")


def shown(text: str) -> str:
    return repr(text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN))
