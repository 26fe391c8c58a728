"""Recognises the exports of Postgres and MySQL, for `init`. A load never guesses this."""

import re
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.csv.dialect import Dialect
from icefeed.formats.csv.exports import MYSQL, POSTGRES
from icefeed.formats.csv.layout import find_layout
from icefeed.formats.plan import FormatOptions

DIALECT = "csv.dialect"

_CSV_OF_COPY = {DIALECT: POSTGRES, "csv.quote": '"'}
_NEEDLESSLY_QUOTED = rb'"[^",\r\n]+"'
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {POSTGRES: set(b"\\bfnrtvN."), MYSQL: set(b'\\0N\t\n\r"')}
_WINDOWS_PATH = re.compile(rb"\b[A-Za-z]:\\[^\\]")
_ZONED_TIME = rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?[+-]\d\d"
_ARRAY_OR_BYTES = rb'(?:"?\{(?:\w+(?:[.,]\w+)*,[\w.]+|\d+|NULL)\}"?|\\\\?x(?:[0-9a-f]{2})+)'
_OF_MYSQL_ALONE = re.compile(rb"\0|0000-00-00")
_PLAIN_NAMES = re.compile(rb"[a-z_][a-z0-9_]*(?:[\t,][a-z_][a-z0-9_]*)*\r?")


def export_settings(text: bytes) -> dict[str, Any]:
    """The settings that lines of delimited text ask for, by their keys under `source.file`."""
    delimiter = _delimiter_of(text)
    has_nulls = _has_cell(text, rb"\\N", delimiter)
    escaped = {pair[0] for pair in _ESCAPE.findall(text)}
    as_null = {"csv.null_values": ["\\N"]} if has_nulls else {}
    is_spelled_so = _has_values_of_postgres(text, delimiter)
    has_quotes = _has_cell(text, b'"[^"]*"', delimiter)
    has_empty_cells = _has_cell(text, b"", delimiter)
    # In the csv format of COPY, a null is an empty cell, and the mark is text.
    is_mark_text = has_quotes and has_empty_cells and is_spelled_so
    if delimiter == "," and (is_mark_text or not has_nulls) and _is_csv_of_copy(text):
        return dict(_CSV_OF_COPY) if is_spelled_so else {}
    if delimiter != "\t":
        is_mysql = escaped != {ord("N")} and escaped <= _ESCAPED[MYSQL] | {ord(delimiter)}
        if has_nulls and is_mysql:
            return {DIALECT: MYSQL, "csv.delimiter": delimiter}
        is_postgres = escaped <= _ESCAPED[POSTGRES] | {ord(delimiter)} and not has_quotes
        is_shown = is_spelled_so or escaped != {ord("N")}
        if has_nulls and is_postgres and is_shown and not _WINDOWS_PATH.search(text):
            return {DIALECT: POSTGRES, "csv.delimiter": delimiter}
        # Beside empty cells for nulls, the mark may well be text.
        return as_null if has_nulls and not has_empty_cells else {}
    has_escapes = bool(escaped & set(b"\\tn\t\n")) and not _WINDOWS_PATH.search(text)
    # One column without a null could as well be the csv format of COPY.
    if not (has_nulls or (b"\t" in text and (has_escapes or is_spelled_so))):
        return {}
    order = (MYSQL, POSTGRES) if _OF_MYSQL_ALONE.search(text) else (POSTGRES, MYSQL)
    return next(({DIALECT: one} for one in order if escaped <= _ESCAPED[one]), as_null)


def fits(text: bytes, settings: dict[str, Any]) -> bool:
    """Whether the text may be an export with these settings, which other files have shown."""
    if settings == _CSV_OF_COPY:
        first = text.partition(b"\n")[0]
        is_one_column = not any(mark in first for mark in b",\t;|")
        return (is_one_column or _delimiter_of(text) == ",") and _is_csv_of_copy(text)
    delimiter = settings.get("csv.delimiter", "\t")
    escaped = {pair[0] for pair in _ESCAPE.findall(text)}
    is_escaped_so = escaped <= _ESCAPED[settings[DIALECT]] | {ord(delimiter)}
    return is_escaped_so and _delimiter_of(text) == delimiter


def _delimiter_of(text: bytes) -> str:
    """The delimiter of the first line. A single column counts as separated by tabs."""
    first = text.partition(b"\n")[0]
    if b"\t" in first and not re.search(rb'[,;|]"|"[,;|]', first.partition(b"\t")[0]):
        return "\t"
    if b"\n\\N\n" in text:
        return "\t"
    mark = max(",;|", key=lambda mark: first.count(mark.encode()))
    return mark if mark.encode() in first else "\t"


def has_header(text: bytes, settings: dict[str, Any]) -> bool | None:
    """Whether an export starts with a header. None if its rows do not show that."""
    options = FormatOptions(
        "csv",
        dialect=settings[DIALECT],
        delimiter=settings.get("csv.delimiter"),
        quote=settings.get("csv.quote"),
    )
    try:
        layout = find_layout(text, options, None)
    except BrokenFile:
        return None
    return layout.header is not None if layout else None


def starts_with_plain_names(text: bytes) -> bool:
    """Whether the first line is spelled as the names of a database's columns usually are."""
    return bool(_PLAIN_NAMES.fullmatch(text.partition(b"\n")[0]))


def _is_csv_of_copy(text: bytes) -> bool:
    """Whether nothing speaks against it: COPY writes no title and no needless quote, and an empty
    cell for null."""
    if _has_cell(text, b"NULL", ",") and not _has_cell(text, b"", ","):
        return False
    if text.partition(b"\n")[0].endswith(b"\r") or _has_cell(text, _NEEDLESSLY_QUOTED, ","):
        return False
    try:
        layout = find_layout(text, FormatOptions("csv", delimiter=","), None)
    except BrokenFile:
        return False
    return layout is None or (not layout.title and layout.dialect == Dialect())


def _has_values_of_postgres(text: bytes, delimiter: str) -> bool:
    has_truths = _has_cell(text, b"t", delimiter) and _has_cell(text, b"f", delimiter)
    return has_truths or any(
        _has_cell(text, one, delimiter) for one in (_ZONED_TIME, _ARRAY_OR_BYTES)
    )


def _has_cell(text: bytes, pattern: bytes, delimiter: str) -> bool:
    mark = re.escape(delimiter.encode())
    return bool(re.search(rb"(?:^|%s)%s(?:%s|\r?\n)" % (mark, pattern, mark), text, re.MULTILINE))
