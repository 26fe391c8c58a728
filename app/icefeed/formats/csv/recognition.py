"""Recognises the exports of Postgres and MySQL, for `init`. A load never guesses this."""

import re
from dataclasses import dataclass
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.csv.dialect import Dialect
from icefeed.formats.csv.exports import MYSQL, POSTGRES
from icefeed.formats.csv.layout import find_layout
from icefeed.formats.plan import FormatOptions

DIALECT_KEY = "csv.dialect"
"""The key, under `source.file`, of the setting that names the database."""

_CSV_OF_COPY = {DIALECT_KEY: POSTGRES, "csv.quote": '"'}
_NEEDLESSLY_QUOTED = rb'"[^",\r\n]+"'
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
# The characters that each database writes after a backslash.
_ESCAPED_BY = {POSTGRES: set(b"\\bfnrtvN."), MYSQL: set(b'\\0N\t\n\r"')}
_WINDOWS_PATH = re.compile(rb"\b[A-Za-z]:\\[^\\]")
_ZONED_TIME = rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?[+-]\d\d"
_ARRAY_OR_BYTES = rb'(?:"?\{(?:\w+(?:[.,]\w+)*,[\w.]+|\d+|NULL)\}"?|\\\\?x(?:[0-9a-f]{2})+)'
_ONLY_MYSQL_WRITES = re.compile(rb"\0|0000-00-00")
_PLAIN_NAMES = re.compile(rb"[a-z_][a-z0-9_]*(?:[\t,][a-z_][a-z0-9_]*)*\r?")


@dataclass(frozen=True)
class _Evidence:
    """The signs of a database's export in a file's first lines."""

    escaped: set[int]
    """The characters that follow a backslash."""
    has_null_marks: bool
    """Whether some cell is `\\N`."""
    has_postgres_values: bool


def export_settings(text: bytes) -> dict[str, Any]:
    """Returns the settings that a file's first lines call for, by their keys under `source.file`.

    They are empty for ordinary CSV.
    """
    delimiter = _first_line_delimiter(text)
    evidence = _Evidence(
        escaped=_escaped_characters(text),
        has_null_marks=_has_cell(text, rb"\\N", delimiter),
        has_postgres_values=_has_postgres_values(text, delimiter),
    )
    if delimiter == "\t":
        return _settings_for_tabs(text, evidence)
    return _settings_for_delimiter(text, delimiter, evidence)


def _settings_for_tabs(text: bytes, evidence: _Evidence) -> dict[str, Any]:
    has_escapes = bool(evidence.escaped & set(b"\\tn\t\n")) and not _WINDOWS_PATH.search(text)
    # One column without a null could as well be the csv format of COPY.
    is_table_of_export = b"\t" in text and (has_escapes or evidence.has_postgres_values)
    if not (evidence.has_null_marks or is_table_of_export):
        return {}
    databases = (MYSQL, POSTGRES) if _ONLY_MYSQL_WRITES.search(text) else (POSTGRES, MYSQL)
    for database in databases:
        if evidence.escaped <= _ESCAPED_BY[database]:
            return {DIALECT_KEY: database}
    return {"csv.null_values": ["\\N"]} if evidence.has_null_marks else {}


def _settings_for_delimiter(text: bytes, delimiter: str, evidence: _Evidence) -> dict[str, Any]:
    """Returns the settings for text whose delimiter is not the tab that both databases prefer."""
    has_quotes = _has_cell(text, b'"[^"]*"', delimiter)
    has_empty_cells = _has_cell(text, b"", delimiter)
    # In the csv format of COPY, a null is an empty cell, and \N is text.
    is_mark_text = has_quotes and has_empty_cells and evidence.has_postgres_values
    may_have_null_marks = evidence.has_null_marks and not is_mark_text
    if delimiter == "," and not may_have_null_marks and _may_be_csv_of_copy(text):
        return dict(_CSV_OF_COPY) if evidence.has_postgres_values else {}
    if not evidence.has_null_marks:
        return {}
    has_other_escapes = evidence.escaped != {ord("N")}
    if has_other_escapes and _has_escapes_of(MYSQL, evidence.escaped, delimiter):
        return {DIALECT_KEY: MYSQL, "csv.delimiter": delimiter}
    if (
        (has_other_escapes or evidence.has_postgres_values)
        and _has_escapes_of(POSTGRES, evidence.escaped, delimiter)
        and not has_quotes
        and not _WINDOWS_PATH.search(text)
    ):
        return {DIALECT_KEY: POSTGRES, "csv.delimiter": delimiter}
    # In a file that has empty cells for its nulls, \N may well be text.
    return {} if has_empty_cells else {"csv.null_values": ["\\N"]}


def may_be_export_with(text: bytes, settings: dict[str, Any]) -> bool:
    """Whether the text may be an export with these settings, which other files have shown."""
    if settings == _CSV_OF_COPY:
        first_line = text.partition(b"\n")[0]
        is_one_column = not any(mark in first_line for mark in b",\t;|")
        return (is_one_column or _first_line_delimiter(text) == ",") and _may_be_csv_of_copy(text)
    delimiter = settings.get("csv.delimiter", "\t")
    return (
        _has_escapes_of(settings[DIALECT_KEY], _escaped_characters(text), delimiter)
        and _first_line_delimiter(text) == delimiter
    )


def _escaped_characters(text: bytes) -> set[int]:
    return {character[0] for character in _ESCAPE.findall(text)}


def _has_escapes_of(database: str, escaped: set[int], delimiter: str) -> bool:
    """Whether the database could have escaped all these characters."""
    return escaped <= _ESCAPED_BY[database] | {ord(delimiter)}


def _first_line_delimiter(text: bytes) -> str:
    """Guesses the delimiter from the first line. A single column counts as separated by tabs."""
    line = text.partition(b"\n")[0]
    # A tab after a quoted cell of another delimiter is probably inside a value.
    if b"\t" in line and not re.search(rb'[,;|]"|"[,;|]', line.partition(b"\t")[0]):
        return "\t"
    if b"\n\\N\n" in text:
        return "\t"
    commonest = max(",;|", key=lambda delimiter: line.count(delimiter.encode()))
    return commonest if commonest.encode() in line else "\t"


def has_header(text: bytes, settings: dict[str, Any]) -> bool | None:
    """Whether an export starts with a header. None if its rows do not show that."""
    options = FormatOptions(
        "csv",
        dialect=settings[DIALECT_KEY],
        delimiter=settings.get("csv.delimiter"),
        quote=settings.get("csv.quote"),
    )
    try:
        layout = find_layout(text, options, names=None)
    except BrokenFile:
        return None
    return layout.header is not None if layout else None


def starts_with_plain_names(text: bytes) -> bool:
    """Whether the first line is spelled as the names of a database's columns usually are."""
    return bool(_PLAIN_NAMES.fullmatch(text.partition(b"\n")[0]))


def _may_be_csv_of_copy(text: bytes) -> bool:
    """Whether nothing speaks against the csv format of Postgres' COPY.

    That has no title and no needless quotes, and an empty cell for null.
    """
    if _has_cell(text, b"NULL", ",") and not _has_cell(text, b"", ","):
        return False
    if text.partition(b"\n")[0].endswith(b"\r") or _has_cell(text, _NEEDLESSLY_QUOTED, ","):
        return False
    try:
        layout = find_layout(text, FormatOptions("csv", delimiter=","), names=None)
    except BrokenFile:
        return False
    return layout is None or (not layout.title and layout.dialect == Dialect())


def _has_postgres_values(text: bytes, delimiter: str) -> bool:
    """Whether some cells are booleans, times, arrays or bytes as Postgres spells them."""
    if _has_cell(text, b"t", delimiter) and _has_cell(text, b"f", delimiter):
        return True
    return _has_cell(text, _ZONED_TIME, delimiter) or _has_cell(text, _ARRAY_OR_BYTES, delimiter)


def _has_cell(text: bytes, pattern: bytes, delimiter: str) -> bool:
    """Whether the pattern matches some whole cell."""
    edge = re.escape(delimiter.encode())
    return bool(re.search(rb"(?:^|%s)%s(?:%s|\r?\n)" % (edge, pattern, edge), text, re.MULTILINE))
