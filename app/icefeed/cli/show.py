"""`icefeed show`"""

from collections.abc import Iterable, Iterator
from typing import Annotated

import pyarrow as pa
import typer

from icefeed.api import Feed
from icefeed.cli.options import AsJson, Conf, FeedNames, Overrides, read_feeds, run_for_each_feed
from icefeed.cli.output import ROWS_IN_A_TABLE, plain_rows, print_json_rows, print_table
from icefeed.logs import log


def show(
    conf: Conf = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="CONDITION", help="A simple condition, such as \"city = 'Lima'\"."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"The most rows to show: {ROWS_IN_A_TABLE}, or all with --json."),
    ] = None,
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show the table's rows."""
    most_rows = ROWS_IN_A_TABLE if limit is None and not as_json else limit

    def show_feed(feed: Feed) -> None:
        with feed.scan(where) as reader:
            pages = reader if most_rows is None else _first_rows(reader, most_rows)
            if as_json:
                for page in pages:
                    print_json_rows(page)
            else:
                rows = pa.Table.from_batches(pages, reader.schema)
                print_table(rows.column_names, plain_rows(rows))

    feeds = read_feeds(conf, overrides, names)
    run_for_each_feed(feeds, show_feed, as_json)


def _first_rows(pages: Iterable[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    """Yields the pages' first rows, and says in the log if there are more."""
    for page in pages:
        yield page[:count]
        if len(page) > count:
            log.info("There are more rows. Raise --limit to see them.")
            return
        count -= len(page)
