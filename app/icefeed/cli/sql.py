"""`icefeed sql`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from icefeed.cli.options import AsJson, Overrides, read_settings
from icefeed.errors import ConfigError, IcefeedError

_SUBSTITUTION = "spark.sql.variable.substitute"


def sql(
    words: Annotated[list[str], typer.Argument(metavar="[CONF] QUERY", help="Spark SQL.")],
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Run a query against the job's catalog."""
    *conf, query = words
    if len(conf) > 1 or os.path.isfile(query):
        raise ConfigError('Give one query, in quotes: icefeed sql CONF "SELECT * FROM orders".')
    settings = read_settings(Path(conf[0]) if conf else None, overrides)

    from pyspark.logger import PySparkLogger

    from icefeed.cli.output import json_line, plain_rows, print_table
    from icefeed.job.session import open_session
    from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure

    # It would print each mistake a second time, with a stack trace.
    PySparkLogger.getLogger("SQLQueryContextLogger").disabled = True
    with open_session(settings) as session:
        session.catalog(settings).use()
        if _SUBSTITUTION not in session.conf:  # A ${...} in a path or a value stays text.
            session.spark.conf.set(_SUBSTITUTION, "false")
        try:
            frame = session.spark.sql(query)
            names = frame.columns
            # Arrow refuses two columns of one name, as a join may give.
            result = frame.toDF(*map(str, range(len(names)))).toArrow() if names else None
        except JAVA_ERRORS as error:
            raise IcefeedError(f"The query failed: {JavaFailure(error)}.") from error
    if result is None:
        return
    if not as_json:
        print_table(names, plain_rows(result))
        return
    keys = [f"{n}_{i + 1}" if n in names[:i] else n for i, n in enumerate(names)]
    for row in plain_rows(result):
        print(json_line(keys, row))
