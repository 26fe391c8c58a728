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
def writing_session(settings: Settings, job_stopped: bool) -> Iterator["Session"]:
    from icefeed.job.opening import find_existing
    from icefeed.job.session import open_session
    from icefeed.tables.delta.log_store import allows_one_writer

    with open_session(settings) as session:
        if settings.destination.format == "delta" and not job_stopped:
            for table in find_existing(settings, session.catalog(settings)):
                if allows_one_writer(table.folders()[0], session.conf):
                    raise ConfigError(
                        f"{table.name} is a Delta table on S3, where two writers can overwrite "
                        "each other's commits. Stop the job and add --job-stopped, or set "
                        "spark.delta.logStore.s3a.impl to a log store for several writers."
                    )
        yield session
