"""Results on standard output: as a table for people, or as JSON Lines."""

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

_UNBOUNDED_WIDTH = 100_000
_label: dict[str, str] = {}


def plain_rows(rows: pa.RecordBatch | pa.Table) -> Iterator[list[Any]]:
    """Each row as values that JSON can hold."""
    columns = [[_plain(value) for value in column] for column in rows.columns]
    return map(list, zip(*columns, strict=True))


def print_json_rows(rows: pa.Table) -> None:
    """A name that comes again, as in a join, gets its position."""
    names = rows.column_names
    keys = [f"{n}_{i + 1}" if n in names[:i] else n for i, n in enumerate(names)]
    for row in plain_rows(rows):
        print(_json(dict(zip(keys, row, strict=True))))


@contextmanager
def labelled(feed: str | None) -> Iterator[None]:
    """Meanwhile each answer in JSON names one of several feeds."""
    _label.update({"job": feed} if feed else {})
    try:
        yield
    finally:
        _label.clear()


def print_json(answer: Any) -> None:
    """`answer` is a dataclass or a dictionary."""
    print(_json(_label | (answer if isinstance(answer, dict) else asdict(answer))))


def _json(value: dict[str, Any]) -> str:
    # JSON escapes the C0 controls itself; the others can move a terminal's cursor too.
    text = json.dumps(value, ensure_ascii=False, default=_iso)
    return text if printable(text) == text else json.dumps(value, default=_iso)


def _iso(time: date) -> str:
    return time.isoformat().replace("+00:00", "Z")


def print_facts(facts: Sequence[tuple[str, str]]) -> None:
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


def _cell(value: Any) -> Text:
    if value is None:
        return Text("null", style="dim")
    return Text(
        printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    )


def _plain(scalar: pa.Scalar) -> Any:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(kind):
        return {name: _plain(value) for name, value in scalar.items()}
    if pa.types.is_map(kind):
        return {str(_plain(pair[0])): _plain(pair[1]) for pair in scalar.values}
    if pa.types.is_list(kind):
        return [_plain(item) for item in scalar.values]
    if pa.types.is_timestamp(kind):  # As text, since Python's own times end with the year 9999.
        text = str(np.datetime64(scalar.value, kind.unit))
        return text.removesuffix(".000000") + ("Z" if kind.tz else "")
    if pa.types.is_date(kind):
        return scalar.cast(pa.string()).as_py()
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
