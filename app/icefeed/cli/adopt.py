"""`icefeed adopt`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import AsJson, Overrides, read_settings, spark_conf, time_of
from icefeed.cli.writing import GIVES_UP_SECONDS, JobStopped, writing_session
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import counted, printable
from icefeed.retry import Patience

if TYPE_CHECKING:
    from icefeed.discovery.spark_checkpoint import Committed


def adopt(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONF] [CHECKPOINT]",
            help="The checkpoint of the Spark file stream, which must have been stopped.",
            show_default=False,
        ),
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="T", help="Adopt the files modified before this time.")
    ] = None,
    tables: Annotated[
        bool, typer.Option("--tables", help="Register the job's tables after catalog.db was lost.")
    ] = False,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Record the files that an earlier job loaded, so that they never load again."""
    conf = list(words or ())
    checkpoint = conf.pop() if conf and before is None and not tables else None
    ways = sum(map(bool, (checkpoint, before, tables)))
    if len(conf) > 1 or ways != 1 or Path(checkpoint or "").is_file():
        raise ConfigError(
            "Give either a checkpoint, --before or --tables: icefeed adopt CONF "
            "s3://bucket/checkpoint."
        )
    end, settings = (
        time_of("--before", before),
        read_settings(Path(conf[0]) if conf else None, overrides),
    )

    from icefeed.cli.output import print_json
    from icefeed.job.adopting import Adopter, adopt_tables

    patience = Patience(GIVES_UP_SECONDS)
    # Before Spark starts, so that a mistyped path creates nothing.
    committed = patience.retry(lambda: _committed(settings, checkpoint)) if checkpoint else None
    with writing_session(settings, job_stopped, creates=True) as session:
        if tables:
            names = patience.retry(lambda: adopt_tables(settings, session))
            print(
                json.dumps({"tables": names})
                if as_json
                else printable(f"Registered {', '.join(names) or 'no table'}.")
            )
            return
        adopter = Adopter(settings, session, patience)
        if committed:
            adopted = adopter.adopt_committed(committed)
        else:
            assert end
            adopted = adopter.adopt_before(end)
    if as_json:
        print_json(adopted)
        return
    known = f" {adopted.known_files:,} more had been recorded." * bool(adopted.known_files)
    print(f"Adopted {counted(adopted.files, 'file')}, as unverified.{known} All others will load.")


def _committed(settings: Settings, checkpoint: str) -> "Committed":
    from icefeed.discovery.spark_checkpoint import SparkCheckpoint
    from icefeed.job.access import bucket_access
    from icefeed.storage.files import bucket_and_key, is_local, is_s3
    from icefeed.storage.store import store_for

    if not (is_s3(checkpoint) or is_local(checkpoint)):
        raise ConfigError(f"{checkpoint} is neither on S3 nor local. Copy it to a folder first.")
    access = bucket_access(settings, spark_conf(settings), bucket_and_key(checkpoint)[0])
    return SparkCheckpoint(checkpoint, store_for(checkpoint, access)).committed()
