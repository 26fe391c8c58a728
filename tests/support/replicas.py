"""Loads a database's events in any order and batching, and compares the table with the database."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal


def load_shuffled(feed, lines, draw):
    """Cuts the lines into files, and loads them in a drawn order and in drawn batches.

    A tombstone stays with its delete. A `retry` follows, for the updates that left out a large
    value and came before their row.
    """
    starts = [index for index, line in enumerate(lines) if index and line.strip() != b"null"]
    cuts = sorted(draw.sample(starts, min(len(starts), draw.randint(3, 12))))
    files = list(zip([0, *cuts], [*cuts, len(lines)], strict=True))
    draw.shuffle(files)
    for start, stop in files:
        feed.write(f"{start:06}.json", b"".join(lines[start:stop]))
        if draw.random() < 0.5:
            feed.run()
    feed.run()
    feed.retry()


def spelled(value):
    """Spells a table's value as JSON can hold it: bytes as hex, and times in UTC."""
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    return f"{value:f}" if isinstance(value, Decimal) else value


def table_rows(feed):
    """Returns the table's rows without icefeed's own column, in the order of `in_order`."""
    rows = feed.arrow().drop_columns("_change_order").to_pylist()
    return in_order({name: spelled(value) for name, value in row.items()} for row in rows)


def in_order(rows):
    return sorted(rows, key=lambda row: json.dumps(row, sort_keys=True))
