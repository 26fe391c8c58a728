"""Values on their way from a file: text, marked with what kind of value it was."""

import re
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_KEPT = 100
_SHOWN = re.compile(r"(?<!\w)'(?:[^'\\]|\\.)*'")


def micros_of(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)


def moment(micros: int) -> datetime:
    return datetime.fromtimestamp(micros / 1e6, UTC)


class Code(StrEnum):
    """The kinds of reject. They are stored, and docs/ledger.md describes each."""

    BAD_VALUE = "bad_value"
    OUT_OF_RANGE = "out_of_range"
    INEXACT = "inexact"
    AMBIGUOUS = "ambiguous"
    MISREAD = "misread"
    REQUIRED = "required"
    UNKNOWN_FIELD = "unknown_field"
    NO_FIELDS = "no_fields"
    DUPLICATE_KEY = "duplicate_key"
    ENCODING = "encoding"
    CELL_COUNT = "cell_count"
    QUOTE = "quote"
    INVALID_JSON = "invalid_json"
    FRAGMENT = "fragment"
    NOT_A_ROW = "not_a_row"
    NO_ARRAY = "no_array"
    NO_MATCH = "no_match"
    ERROR_CELL = "error_cell"
    TOO_LARGE = "too_large"
    SQL_ERROR = "sql_error"
    PYTHON_ERROR = "python_error"
    UNSTORABLE = "unstorable"
    OVERTAKEN = "overtaken"
    BAD_MESSAGE = "bad_message"


class Number(str):
    """A number as it was written."""

    __slots__ = ()


class Cell(str):
    """Text that has no type of its own, as in CSV or a folder's name."""

    __slots__ = ()


class Blob(str):
    """Bytes, as base64."""

    __slots__ = ()


class Doubtful(Cell):
    """A cell that has two readings, or none, so that no field may take it."""

    reason: str
    code = Code.AMBIGUOUS


class Content(Cell):
    """The text of an XML element or attribute. Where an array is wanted, it is the one item."""

    __slots__ = ()


class JoinedContent(Content):
    """Text that was joined across an XML element's children. Only a string may take it.

    The digits of `10<sup>3</sup>` are no number.
    """

    __slots__ = ()


class Element(dict[str, Any]):
    """An XML element's attributes and children. Any text of its own is among them too."""

    KEY = "value"
    text: Content | None = None
    is_leaf = False

    @classmethod
    def of(cls, value: Any) -> Any:
        return cls({cls.KEY: value}) if isinstance(value, Content) else value


class UnionBranch(dict[str, Any]):
    """A record from a union of several kinds. Only its name tells which it is."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(members)
        self.name = name

    def wrapped(self) -> dict[str, Any]:
        return {self.name: dict(self)}


class BadValue(ValueError):
    """The value cannot be stored without loss. The message completes "<value> ..."."""

    def __init__(self, message: str, code: str = Code.BAD_VALUE) -> None:
        super().__init__(message)
        self.code = code

    def of(self, text: str, field: str) -> "BadRow":
        cause = BadRow(field, f"{shown(text)} {self}", self.code)
        cause.value = text[:_LONGEST_KEPT]
        return cause


class BadRow(Exception):
    """Why a row is rejected. `field` is None when the fault is the whole row's."""

    value: str | None = None
    """The start of the value that did not fit its type, if that is the fault."""

    def __init__(self, field: str | None, reason: str, code: str) -> None:
        super().__init__(field, reason, code)
        self.field = field
        self.reason = reason
        self.code = code


def unknown_field_cause(field: str) -> BadRow:
    return BadRow(field, "the field is not in the schema (source.new_fields)", Code.UNKNOWN_FIELD)


def shown(text: str, longest: int = 60) -> str:
    """How a message quotes a file's content: in single quotes, by which `masked` finds it."""
    return "'" + repr('"' + text[:longest] + "…" * (len(text) > longest))[2:]


def mask_content(message: str) -> str:
    return _SHOWN.sub("[hidden]", message)
