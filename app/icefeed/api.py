"""The public names. Nothing here exits, or sets up signals or logging."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pyarrow as pa

from icefeed.commands.adopt import Adopted, Adopter
from icefeed.commands.amend import Amender, check_amendable
from icefeed.commands.check import problems_of
from icefeed.commands.explain import Event, Explanation, explanations
from icefeed.commands.init import draft
from icefeed.commands.preview import Preview, Previewer
from icefeed.commands.retry import Retrier
from icefeed.commands.spark_checkpoint import committed_in
from icefeed.commands.status import Backlog, Finding, Group, Status, status_of
from icefeed.commands.survey import Scope, Survey
from icefeed.commands.verify import Verification, Verifier
from icefeed.commands.wording import shown
from icefeed.config.hocon import Config, Overrides
from icefeed.config.load import load_settings
from icefeed.config.settings import Rejects
from icefeed.engines.spark.conf import is_submitted, submitted_conf
from icefeed.errors import ConfigError, IcefeedError, Problem
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.feed.feed import OpenFeed
from icefeed.feed.report import FileReport, Result
from icefeed.formats.transform import resolved
from icefeed.job.upkeep import Tidied, maintain_now
from icefeed.probing import probes_for
from icefeed.retry import Retry
from icefeed.running import GIVES_UP_SECONDS, Running
from icefeed.wiring import Wiring

if TYPE_CHECKING:
    from icefeed.clouds.aws.provisioning.commands import AwsCommands

__all__ = [
    "Adopted",
    "Backlog",
    "ConfigError",
    "Event",
    "Explanation",
    "Feed",
    "FileReport",
    "Finding",
    "Group",
    "IcefeedError",
    "Preview",
    "Problem",
    "Result",
    "Running",
    "Status",
    "Tidied",
    "Verification",
    "draft_config",
    "is_submitted",
    "shown",
]

_T = TypeVar("_T")

SparkSession = Any
"""PySpark's, which is only imported by a job that needs it."""
Function = Callable[[pa.RecordBatch], pa.RecordBatch]


class Feed:
    """One source, loaded into one table, as one config describes it.

    It holds nothing open between calls, so any thread may use it. With `spark`, a call runs in a
    copy of that session, which has its catalogs and functions and leaves it as it was.
    """

    def __init__(
        self,
        config: Config,
        overrides: Overrides = (),
        transform: Function | None = None,
        needs_source: bool = True,
    ) -> None:
        submitted = submitted_conf() if is_submitted() else None
        self.settings = load_settings(config, overrides, submitted, needs_source, transform)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        overrides: Overrides = (),
        transform: Function | None = None,
    ) -> Self:
        """Raises ConfigError, whose `problems` are all the mistakes."""
        return cls(Path(path), overrides, transform)

    @classmethod
    def from_string(
        cls, text: str, overrides: Overrides = (), transform: Function | None = None
    ) -> Self:
        return cls(text, overrides, transform)

    @classmethod
    def from_dict(
        cls, keys: Mapping[str, Any], overrides: Overrides = (), transform: Function | None = None
    ) -> Self:
        """Keys may be nested, or hold dots."""
        return cls(keys, overrides, transform)

    @property
    def name(self) -> str:
        return self.settings.job

    def check(
        self,
        connect: bool = False,
        spark: SparkSession = None,
        on_pass: Callable[[str, str], object] = lambda _key, _found: None,
    ) -> list[Problem]:
        """What the config alone cannot show: whether its function imports, and with `connect`
        whether the engine, the source, the queue and the tables can be used."""
        wiring = self._wiring(spark, give_up_after_seconds=0)
        try:
            if function := self.settings.transform.python:
                resolved(function)
            source = wiring.source()
        except ConfigError as error:
            return error.problems
        if not connect:
            return []
        return problems_of(probes_for(wiring, source), on_pass)

    def preview(
        self,
        files: Sequence[str | os.PathLike[str]] = (),
        limit: int | None = None,
        records: bool = False,
        spark: SparkSession = None,
        on_rows: Callable[[pa.Table], object] | None = None,
    ) -> Preview:
        """What a load of these files, or of the source's, would give. It writes nothing.

        `records` leaves out the transforms. `on_rows` takes the rows as they come, for more than
        fit in memory; the answer then has neither rows nor rejects.
        """
        settings = self.settings
        if records:
            to = settings.destination.model_copy(update={"rejects": Rejects(keep_text=True)})
            settings = settings.model_copy(update={"destination": to})
        wiring = Wiring(settings, spark, Retry(GIVES_UP_SECONDS))
        previewer = Previewer(settings, wiring.source(), [os.fspath(f) for f in files], on_rows)
        preview = partial(previewer.preview, limit=limit, as_records=records)
        if settings.transform.has_sql and not records:
            with wiring.for_sql() as engine:
                return preview(engine)
        return wiring.asking(preview) if settings.source.declared == "table" else preview(None)

    def run_once(
        self, spark: SparkSession = None, on_batch: Callable[[Result], object] | None = None
    ) -> Result:
        """Loads all that is waiting. Rejected rows and failed files are in the answer."""
        return Running(self.settings, spark, True, on_batch).run()

    def start(
        self,
        spark: SparkSession = None,
        on_batch: Callable[[Result], object] | None = None,
        once: bool = False,
    ) -> Running:
        """Loads files as they land, in a thread. `on_batch` is called once a batch has landed."""
        return Running(self.settings, spark, once, on_batch).start()

    def status(
        self, *globs: str, since: datetime | None = None, spark: SparkSession = None
    ) -> Status:
        """Of the files that match and were recorded since; by default, of all."""
        return self._ask(spark, lambda survey: status_of(survey, Scope(globs, since)))

    def explain(self, name: str, spark: SparkSession = None) -> list[Explanation]:
        """One for each file that has this name, path or URL; or one that says there is none."""
        return self._ask(spark, lambda survey: explanations(survey, name))

    def verify(
        self,
        *globs: str,
        since: datetime | None = None,
        until: datetime | None = None,
        spark: SparkSession = None,
    ) -> Verification:
        """Holds source, ledger and table against each other, for the files modified meanwhile."""
        return self._ask(
            spark, lambda survey: Verifier(survey, Scope(globs, since, until)).verify()
        )

    def retry(self, *globs: str, spark: SparkSession = None, job_stopped: bool = False) -> Result:
        """Loads rejected rows, and failed and skipped files, with this config."""
        return self._correct(spark, job_stopped, lambda feed: Retrier(feed).retry(globs))

    def reload(
        self,
        *globs: str,
        rolled_back: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Result:
        """Replaces the rows of these files by their content, or loads what a rollback removed."""
        check_amendable("reload", globs, rolled_back, self.settings.destination)
        return self._correct(spark, job_stopped, lambda feed: Amender(feed).reload(globs))

    def undo(
        self,
        *globs: str,
        rolled_back: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Result:
        """Removes the rows of these files, or accepts a rollback. The rows then stay out."""
        check_amendable("undo", globs, rolled_back, self.settings.destination)
        return self._correct(spark, job_stopped, lambda feed: Amender(feed).undo(globs))

    def accept_rows(self, spark: SparkSession = None, job_stopped: bool = False) -> int:
        """Has `verify` take the table's number of rows as right. Returns how far off it was."""
        return self._correct(spark, job_stopped, lambda feed: Amender(feed).accept_rows())

    def adopt(
        self,
        what: str | os.PathLike[str] | datetime,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Adopted:
        """Records the files of a Spark file stream's checkpoint, or those from before a time."""
        wiring = self._wiring(spark, waits=job_stopped)
        # First, so that a mistyped path creates nothing.
        found = (
            what
            if isinstance(what, datetime)
            else wiring.retry.call(lambda: committed_in(os.fspath(what), wiring.store))
        )

        def adopt(engine: Engine) -> Adopted:
            return Adopter(self.settings, engine, wiring.source(engine), wiring.retry).adopt(found)

        return wiring.with_engine("load", adopt)

    def adopt_tables(self) -> list[str]:
        """Registers the tables again after the embedded catalog's file was lost."""
        wiring = self._wiring(None)
        return wiring.retry.call(wiring.register_tables)

    def maintain(self, spark: SparkSession = None, job_stopped: bool = False) -> list[Tidied]:
        """Compacts the tables, expires their snapshots and deletes unused files."""
        wiring = self._wiring(spark, waits=job_stopped)
        return wiring.with_engine(
            "correct", lambda engine: list(maintain_now(self.settings, engine, wiring.retry))
        )

    def sql(self, query: str, spark: SparkSession = None) -> pa.Table | None:
        """Runs Spark SQL in the feed's catalog and schema."""
        with self._wiring(spark).spark("ask") as engine:
            assert engine.sql
            return engine.sql.query(query)

    def aws(self, path: str | None = None) -> "AwsCommands":
        """What `icefeed aws` does, for this folder or the config's."""
        from icefeed.clouds.aws.provisioning.commands import AwsCommands

        return AwsCommands(self.settings, self._wiring(None).conf, path)

    def _wiring(
        self,
        spark: SparkSession,
        give_up_after_seconds: float = GIVES_UP_SECONDS,
        waits: bool = False,
    ) -> Wiring:
        retry = Retry(give_up_after_seconds, events=Events(self.name))
        return Wiring(self.settings, spark, retry, waits)

    def _ask(self, spark: SparkSession, question: Callable[[Survey], _T]) -> _T:
        wiring = self._wiring(spark)

        def answer(engine: Engine | None) -> _T:
            survey = Survey(self.settings, wiring.source(engine), engine, wiring.retry)
            return wiring.retry.call(partial(question, survey))

        return wiring.asking(answer)

    def _correct(
        self, spark: SparkSession, job_stopped: bool, correct: Callable[[OpenFeed], _T]
    ) -> _T:
        wiring = self._wiring(spark, waits=job_stopped)

        def on(engine: Engine) -> _T:
            return correct(
                OpenFeed.existing(self.settings, engine, wiring.source(engine), wiring.retry)
            )

        return wiring.with_engine("correct", on)


def draft_config(path: str) -> str:
    """A config for the files at this path, with the schema that a sample of them shows."""
    return draft(path, lambda settings: Wiring(settings, None, Retry()).source())
