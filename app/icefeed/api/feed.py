"""One feed, and all that can be done with it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow as pa

from icefeed.commands.adopt import Adopted, Adopter
from icefeed.commands.amend import Amender, check_can_take_rows_back, check_usage
from icefeed.commands.check import problems_of, try_start
from icefeed.commands.explain import Explanation, explanations
from icefeed.commands.init import draft
from icefeed.commands.preview import Preview, Previewer
from icefeed.commands.rebuild.command import Rebuilder, Rebuilt
from icefeed.commands.rejects import RejectKind, kinds_of
from icefeed.commands.retry import Retrier
from icefeed.commands.rollback import AfterRollback
from icefeed.commands.spark_checkpoint import committed_in
from icefeed.commands.status import Status, status_of
from icefeed.commands.survey import Scope, Survey
from icefeed.commands.verify import Verification, Verifier
from icefeed.config import feeds
from icefeed.config.hocon import Config, Overrides
from icefeed.config.load import LoadOptions
from icefeed.config.settings import RejectsSettings, Settings
from icefeed.discovery.paths.places import Places
from icefeed.engines.resources import Resources
from icefeed.engines.spark.conf import is_submitted, submitted_conf
from icefeed.errors import ConfigError, IcefeedError, Problem
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.feed.feed import OpenFeed
from icefeed.feed.report import Result
from icefeed.feed.upkeep import UpkeepResult, maintain_now
from icefeed.formats.rows.transform import resolved
from icefeed.job.probing import probes_for
from icefeed.job.registry import exactly
from icefeed.job.running import Running
from icefeed.job.wiring import Wiring
from icefeed.ledger.runs import Failure
from icefeed.logs import redacted
from icefeed.retry import GIVES_UP_SECONDS, Retry

_T = TypeVar("_T")

SparkSession = Any
"""PySpark's, which is only imported by a job that needs it."""
Function = Callable[[pa.RecordBatch], pa.RecordBatch]


class Configured:
    """The ways to read a config."""

    def __init__(
        self,
        config: Config,
        overrides: Overrides = (),
        transform: Function | None = None,
        needs_source: bool = True,
    ) -> None:
        reading = LoadOptions(submitted_conf() if is_submitted() else None, needs_source, transform)
        self._config = feeds.load_feeds(config, overrides, reading)
        self._set_up()

    def _set_up(self) -> None:
        raise NotImplementedError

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


class Feed(Configured):
    """One source, loaded into one table, as a config describes it.

    It holds nothing open between calls, so any thread may use it. With `spark`, a call runs in a
    copy of that session, which has its catalogs and functions and leaves it as it was.
    """

    settings: Settings
    _places: Places | None = None
    _shared: Resources | None = None

    def _set_up(self) -> None:
        if not self._config.is_single:
            raise ConfigError.at("feeds", "the config has several. Read it with icefeed.Feeds.")
        (self.settings,) = self._config.fixed.values()

    @classmethod
    def _among(
        cls, config: feeds.FeedsConfig, settings: Settings, places: Places, shared: Resources | None
    ) -> Self:
        feed = cls.__new__(cls)
        feed._config, feed.settings, feed._shared = config, settings, shared
        feed._places = None if config.is_single else places
        return feed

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
        if source.is_missing:
            try:
                self._ask(spark, _check_was_cleared)
            except IcefeedError as error:
                return [Problem("source", redacted(str(error)))]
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
            to = settings.destination.model_copy(
                update={"rejects": RejectsSettings(keep_text=True)}
            )
            settings = settings.model_copy(update={"destination": to})
        wiring = Wiring(settings, spark, Retry(GIVES_UP_SECONDS), False, self._places, self._shared)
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
        return self._running(spark, True, on_batch).run()

    def start(
        self,
        spark: SparkSession = None,
        on_batch: Callable[[Result], object] | None = None,
        once: bool = False,
    ) -> Running[Result]:
        """Loads files as they land, in a thread. `on_batch` is called once a batch has landed."""
        return self._running(spark, once, on_batch).start()

    def status(
        self, *globs: str, since: datetime | None = None, spark: SparkSession = None
    ) -> Status:
        """Of the files that match and were recorded since; by default, of all."""

        def ask(survey: Survey) -> Status:
            status = status_of(survey, Scope(globs, since))
            try:
                if not status.failure:
                    _check_was_cleared(survey)
                    try_start(survey)
            except IcefeedError as error:
                return replace(status, failure=Failure(redacted(str(error))))
            return status

        return self._ask(spark, ask)

    def rejects(
        self, since: datetime | None = None, spark: SparkSession = None
    ) -> list[RejectKind]:
        """By field and code, the commonest first."""
        return self._ask(spark, lambda survey: kinds_of(survey, Scope(since=since)))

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

        def ask(survey: Survey) -> Verification:
            _check_was_cleared(survey)
            return Verifier(survey, Scope(globs, since, until)).verify()

        return self._ask(spark, ask)

    def retry(
        self,
        *globs: str,
        whole: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Result:
        """Loads rejected rows, and failed and skipped files, with this config.

        With `whole`, the parts that a named delivery has now replace those that were cleared.
        """
        if whole and not globs:
            raise ConfigError("--whole removes rows, so name the delivery that it is for.")
        return self._correct(spark, job_stopped, lambda feed: Retrier(feed).retry(globs, whole))

    def reload(
        self,
        *globs: str,
        rolled_back: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Result:
        """Replaces the rows of these files by their content, or loads what a rollback removed."""
        check_usage("reload", globs, rolled_back)
        if rolled_back:
            return self._correct(spark, job_stopped, lambda feed: AfterRollback(feed).reload())
        check_can_take_rows_back("reload", self.settings.destination)
        return self._correct(spark, job_stopped, lambda feed: Amender(feed).reload(globs))

    def undo(
        self,
        *globs: str,
        rolled_back: bool = False,
        keep_rows: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Result:
        """Removes the rows of these files, or accepts a rollback. The rows then stay out.

        Named files that have failed or were skipped are put aside; with `keep_rows`, only that.
        """
        check_usage("undo", globs, rolled_back)
        if rolled_back:
            return self._correct(spark, job_stopped, lambda feed: AfterRollback(feed).accept())
        return self._correct(spark, job_stopped, lambda feed: Amender(feed).undo(globs, keep_rows))

    def rebuild(
        self,
        dry_run: bool = False,
        whole: bool = False,
        spark: SparkSession = None,
        job_stopped: bool = False,
    ) -> Rebuilt:
        """Reads all loaded files again, and replaces rows, schema and partitioning in one commit.

        With `whole`, rows that no file brings go too, such as those of other writers.
        """

        def rebuild(feed: OpenFeed) -> Rebuilt:
            rebuilder = Rebuilder(feed, whole)
            return rebuilder.dry_run() if dry_run else rebuilder.rebuild()

        return self._correct(spark, job_stopped, rebuild)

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

    def maintain(self, spark: SparkSession = None, job_stopped: bool = False) -> list[UpkeepResult]:
        """Compacts the tables, expires their snapshots and deletes unused files."""
        wiring = self._wiring(spark, waits=job_stopped)
        return wiring.with_engine(
            "correct",
            lambda engine: list(
                maintain_now(self.settings, engine, wiring.source(engine), wiring.retry)
            ),
        )

    def sql(self, query: str, spark: SparkSession = None) -> pa.Table | None:
        """Runs Spark SQL in the feed's catalog and schema."""
        with self._wiring(spark).spark("ask") as engine:
            assert engine.sql
            return engine.sql.query(query)

    def _wiring(
        self,
        spark: SparkSession,
        give_up_after_seconds: float = GIVES_UP_SECONDS,
        waits: bool = False,
    ) -> Wiring:
        retry = Retry(give_up_after_seconds, events=Events(self.name))
        return Wiring(self.settings, spark, retry, waits, self._places, self._shared)

    def _running(
        self, spark: SparkSession, once: bool, on_batch: Callable[[Result], object] | None
    ) -> Running[Result]:
        def own(results: dict[str, Result]) -> Result:
            return results.get(self.name) or Result(job=self.name)

        return Running(self._config, [exactly(self.name)], spark, once, on_batch, own)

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


def _check_was_cleared(survey: Survey) -> None:
    survey.source.check_was_cleared(survey.records.ledger if survey.records else None)


def draft_config(path: str) -> str:
    """A config for the files at this path, with the schema that a sample of them shows."""
    return draft(path, lambda settings: Wiring(settings, None, Retry()).source())
