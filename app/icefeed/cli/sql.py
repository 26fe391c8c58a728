"""`icefeed sql`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from icefeed.cli.options import AsJson, FeedNames, Overrides, read_feeds
from icefeed.cli.output import plain_rows, print_json_rows, print_table
from icefeed.errors import ConfigError, IcefeedError


def sql(
    words: Annotated[list[str], typer.Argument(metavar="[CONF] QUERY", help="Spark SQL.")],
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Run a query against the job's catalog."""
    *conf, query = words
    if len(conf) > 1 or os.path.isfile(query):
        raise ConfigError('Give one query, in quotes: icefeed sql CONF "SELECT * FROM orders".')
    feeds = read_feeds(Path(conf[0]) if conf else None, overrides, names)
    first = next(iter(feeds.values()), None)
    if first is None:
        raise IcefeedError("The config has no feed yet, so there is no catalog to ask.")
    rows = first.sql(query)
    if rows is None:
        return
    if as_json:
        print_json_rows(rows)
    else:
        print_table(rows.column_names, plain_rows(rows))
