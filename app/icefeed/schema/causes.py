"""Why a value or a row is rejected, and how a message may quote a file's content."""

import re
from enum import StrEnum

_LONGEST_KEPT_VALUE = 100
_QUOTED_CONTENT = re.compile(r"(?<!\w)'(?:[^'\\]|\\.)*'")


class RejectCode(StrEnum):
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


class BadValue(ValueError):
    """A value cannot be stored without loss.

    The message leaves out its subject, as in "is not a number". A BadRow puts the value before it.
    """

    def __init__(self, message: str, code: str = RejectCode.BAD_VALUE) -> None:
        super().__init__(message)
        self.code = code

    def as_bad_row(self, text: str, field: str) -> "BadRow":
        """Returns the cause for rejecting the row in which `field` has this text."""
        cause = BadRow(field, f"{quote_content(text)} {self}", self.code)
        cause.value = text[:_LONGEST_KEPT_VALUE]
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
    reason = "the field is not in the schema (source.new_fields)"
    return BadRow(field, reason, RejectCode.UNKNOWN_FIELD)


def quote_content(text: str, longest: int = 60) -> str:
    """Shortens and escapes some of a file's content for a message.

    The result is always in single quotes, by which `mask_content` finds it.
    """
    if len(text) > longest:
        text = text[:longest] + "…"
    # `repr` chooses single quotes for a text that has a double one, so one is put in and cut off.
    return "'" + repr('"' + text)[2:]


def mask_content(message: str) -> str:
    """Hides whatever `quote_content` has put into the message."""
    return _QUOTED_CONTENT.sub("[hidden]", message)


def quoted_content(message: str) -> list[str]:
    """Returns whatever `quote_content` has put into the message."""
    return _QUOTED_CONTENT.findall(message)
