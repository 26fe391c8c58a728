"""Prints results on standard output: as tables for people, or as JSON Lines."""

import base64
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from icefeed.logs import printable, redacted

ROWS_IN_A_TABLE = 20
"""How many rows a command shows to a person, unless `--limit` is given."""

_UNBOUNDED_WIDTH = 100_000
_json_label: dict[str, str] = {}

Rows = list[list[str]]
"""A table of text, whose first row has the headings."""


def plain_rows(rows: pa.RecordBatch | pa.Table) -> Iterator[list[Any]]:
    """Returns each row as a list of values that JSON can hold."""
    columns = [[_plain_value(value) for value in column] for column in rows.columns]
    return map(list, zip(*columns, strict=True))


def print_json_rows(rows: pa.RecordBatch | pa.Table) -> None:
    """Prints an object for each row. A repeated column name, as in a join, gets its position."""
    names = rows.column_names
    keys = [f"{n}_{i + 1}" if n in names[:i] else n for i, n in enumerate(names)]
    for row in plain_rows(rows):
        print(_to_json(dict(zip(keys, row, strict=True))))


@contextmanager
def json_labelled(feed: str | None) -> Iterator[None]:
    """Adds the feed's name to each answer that `print_json` prints. None adds nothing."""
    if feed:
        _json_label["job"] = feed
    try:
        yield
    finally:
        _json_label.clear()


def print_json(answer: Any) -> None:
    """Prints a dataclass or a dictionary as one line of JSON."""
    print(_to_json(_json_label | (answer if isinstance(answer, dict) else asdict(answer))))


def _to_json(value: dict[str, Any]) -> str:
    # JSON escapes the C0 controls itself; the others can move a terminal's cursor too.
    text = json.dumps(value, ensure_ascii=False, default=_iso)
    return text if printable(text) == text else json.dumps(value, default=_iso)


def _iso(time: date) -> str:
    return time.isoformat().replace("+00:00", "Z")


def print_facts(facts: Sequence[tuple[str, str]]) -> None:
    """Prints labels and their texts in two columns."""
    width = max((len(label) for label, _ in facts), default=0)
    for label, text in facts:
        print(f"{label:{width}}  {printable(redacted(text))}")


def print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH).print(table)


def print_rows(table: Rows) -> None:
    """Prints the table after an empty line, or nothing if it has only its headings."""
    headings, *rows = table
    if rows:
        print()
        print_table(headings, rows)


def _cell(value: Any) -> Text:
    if value is None:
        return Text("null", style="dim")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return Text(printable(text))


def _plain_value(scalar: pa.Scalar) -> Any:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(kind):
        return {name: _plain_value(value) for name, value in scalar.items()}
    if pa.types.is_map(kind):
        return {str(_plain_value(pair[0])): _plain_value(pair[1]) for pair in scalar.values}
    if pa.types.is_list(kind):
        return [_plain_value(item) for item in scalar.values]
    if pa.types.is_timestamp(kind):  # As text, since Python's own times end with the year 9999.
        text = str(np.datetime64(scalar.value, kind.unit))
        return text.removesuffix(".000000") + ("Z" if kind.tz else "")
    if pa.types.is_date(kind):
        return scalar.cast(pa.string()).as_py()
    # A 32-bit float goes through its text, so that 0.1 is not shown as 0.10000000149011612.
    value = float(scalar.cast(pa.string()).as_py()) if kind == pa.float32() else scalar.as_py()
    match value:
        case bytes():
            return base64.b64encode(value).decode()
        case Decimal():
            return f"{value:f}"
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case str() | int() | float():
            return value
    return str(value)
