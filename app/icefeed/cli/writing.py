"""What the commands that change a job's tables share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.config.settings import Settings
from icefeed.errors import ConfigError

if TYPE_CHECKING:
    from icefeed.job.session import Session

GIVES_UP_SECONDS = 120

JobStopped = Annotated[
    bool,
    typer.Option(
        "--job-stopped",
        help="Nothing else writes to the tables. Needed for Delta on S3, which allows one writer.",
    ),
]


@contextmanager
def writing_session(
    settings: Settings, job_stopped: bool, creates: bool = False
) -> Iterator["Session"]:
    from icefeed.job.session import open_session
    from icefeed.ledger.tables import find_tables
    from icefeed.tables.delta.log_store import allows_one_writer

    with open_session(settings, creates=creates) as session:
        if settings.destination.format == "delta" and not job_stopped:
            found = find_tables(session.catalog(settings), settings.destination.table, settings.job)
            # Without a ledger, no job of icefeed's can be running.
            for table in filter(None, (found.ledger and found.destination, found.ledger)):
                if allows_one_writer(table.folders()[0], session.conf):
                    raise ConfigError(
                        f"{table.name} is a Delta table on S3, where two writers can overwrite "
                        "each other's commits. Stop the job and add --job-stopped, or set "
                        "spark.delta.logStore.s3a.impl to a log store for several writers."
                    )
        yield session
