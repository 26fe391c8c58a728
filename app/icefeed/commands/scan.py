"""Reads the destination's rows, for `icefeed show` and `Feed.scan`."""

from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa

from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import NotSimple
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError, IcefeedError, NeedsSpark
from icefeed.feed.engine import Engine, RowFilter
from icefeed.logs import log
from icefeed.schema.types import Struct, plain_arrow

_KEY = "where"


def start_scan(
    settings: Settings, engine: Engine | None, where: str | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Returns the table's schema, and the pages of its rows that meet the condition.

    The first page is read at once, so that NeedsSpark is raised while Spark can still take over.
    """
    table = engine.catalog.find(settings.destination.table) if engine else None
    if not (engine and table):
        raise IcefeedError(
            f"The table {settings.destination.table} does not exist yet. `icefeed run CONF --once` "
            "creates it, and `icefeed preview CONF` shows the rows that it would load."
        )
    info = table.info()
    row_filter = None if where is None else _compile(where, info.schema, engine)
    pages = filter(len, engine.stream_rows(table, row_filter))
    first = list(islice(pages, 1))
    for name, kind in info.foreign.items():
        log.warning("The column %r is left out, since icefeed cannot read a %s.", name, kind)
    return pa.schema(plain_arrow(info.schema)), chain(first, _without_spark(pages, table.name))


def _compile(where: str, schema: Struct, engine: Engine) -> RowFilter:
    from icefeed.conditions.compiler import compile_condition  # It imports sqlglot, which is slow.

    session = SessionSettings.of(engine.conf, is_on_spark=engine.sql is not None)
    try:
        return RowFilter(where, compile_condition(_KEY, where, {RowFilter.ROWS: schema}, session))
    except NotSimple as why:
        raise ConfigError.at(
            _KEY,
            f"the condition {why}. It may have columns, literals, comparisons of like types, IN, "
            "BETWEEN, LIKE, IS NULL, AND, OR and NOT. For anything else, use `icefeed sql CONF`.",
        ) from why


def _without_spark(pages: Iterator[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
    """Turns NeedsSpark into a failure, since Spark would give the first rows a second time."""
    try:
        yield from pages
    except NeedsSpark as need:
        raise IcefeedError(
            f"Cannot read the rest of {name} without Spark, because {need}. Use `icefeed sql CONF`."
        ) from need
