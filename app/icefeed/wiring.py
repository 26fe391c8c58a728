"""Gives a feed its engine and its cloud. Each is imported only once it is chosen."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from icefeed.clouds.aws.access import from_iceberg, from_s3a, s3a_options
from icefeed.clouds.aws.source import bucket_access, queue_access
from icefeed.clouds.stores import store_for
from icefeed.commands.check import Probe
from icefeed.config.load import not_local
from icefeed.config.settings import Settings
from icefeed.discovery.selection import Selection
from icefeed.engines.catalogs import check_exists, choose_catalog
from icefeed.engines.spark.conf import (
    callers_session,
    checked_spark,
    hadoop_configured,
    is_submitted,
    known_conf,
    where_configured,
)
from icefeed.errors import ConfigError, NeedsSpark, NoCatalogYet
from icefeed.feed.engine import Engine
from icefeed.feed.opening import find_existing
from icefeed.feed.source import Source
from icefeed.job.java import find_java
from icefeed.job.platforms import installed_spark, supported
from icefeed.ledger.tables import SUFFIXES, locations_of
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.schema.zones import parse_zone
from icefeed.storage.files import bucket_and_key, is_s3
from icefeed.storage.store import Store, put

if TYPE_CHECKING:
    from icefeed.clouds.aws.sqs import Sqs

_T = TypeVar("_T")
_ZONE_KEY = "spark.sql.session.timeZone"

Purpose = Literal["ask", "correct", "load", "keep_loading"]
_CREATING: tuple[Purpose, ...] = ("load", "keep_loading")


class Wiring:
    """For one call of the API. `spark` is the session that its caller has passed."""

    def __init__(self, settings: Settings, spark: Any, retry: Retry, waits: bool = True) -> None:
        """`waits` for the lease of a table that takes one writer, if its holder seems dead."""
        self._waits = waits
        self.settings = settings
        self.retry = retry
        self._is_given = spark is not None
        self._spark = callers_session() if spark is None else spark

    @cached_property
    def conf(self) -> dict[str, str]:
        return known_conf(self.settings.spark, self._spark)

    def with_engine(self, purpose: Purpose, work: Callable[[Engine], _T]) -> _T:
        """The local engine commits nothing that it cannot finish, so Spark can take over."""
        settings, is_question = self.settings, purpose == "ask"
        level = logging.DEBUG if is_question else logging.INFO
        if (why := self._why_spark(is_question)) is None:
            try:
                with self.local(purpose) as engine:
                    why = "`engine` says so" if settings.engine == "local" else None
                    log.log(level, "The engine is local, because %s.", why or "nothing needs Spark")
                    return work(engine)
            except NeedsSpark as need:
                if settings.engine == "local":
                    raise ConfigError(f"engine: {not_local(str(need))}") from None
                why = str(need)
        log.log(level, "The engine is Spark, because %s.", why)
        with self.spark(purpose) as engine:
            return work(engine)

    def asking(self, work: Callable[[Engine | None], _T]) -> _T:
        """Before the first run there may be no catalog to open."""
        try:
            return self.with_engine("ask", work)
        except NoCatalogYet:
            return work(None)

    @contextmanager
    def spark(self, purpose: Purpose) -> Iterator[Engine]:
        checked_spark()
        from icefeed.engines.spark.engine import SparkEngine
        from icefeed.engines.spark.session import open_session

        creates, keeps_running = purpose in _CREATING, purpose == "keep_loading"
        with ExitStack() as until:
            session = until.enter_context(
                open_session(self.settings, self._spark, creates, keeps_running)
            )
            guard, to = None, self.settings.destination
            if to.format == "delta" and purpose != "ask":
                from icefeed.engines.spark.delta.one_writer import Guard

                conf = session.choice.options | session.conf
                guard = until.enter_context(closing(Guard(to.table, conf, self.retry, self._waits)))
            yield SparkEngine(self.settings, session, until, guard)

    @contextmanager
    def for_sql(self) -> Iterator[Engine]:
        """If need be with a warehouse that is thrown away: only a load creates the real one."""
        with ExitStack() as stack:
            try:
                engine = stack.enter_context(self.spark("ask"))
            except NoCatalogYet:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="icefeed-"))
                to = self.settings.destination.model_copy(update={"warehouse": folder})
                scratch = Wiring(
                    self.settings.model_copy(update={"destination": to}), self._spark, self.retry
                )
                engine = stack.enter_context(scratch.spark("load"))
            yield engine

    def source(self, engine: Engine | None = None) -> Source:
        settings, conf = self.settings, engine.conf if engine else self.conf
        selection = Selection(settings.source.file, settings.source.queue)
        selection.leave_out(*engine.own_places if engine else ())
        stores = partial(store_for, access=bucket_access(settings, conf, _bucket(selection)))
        try:
            zone = settings.source.timezone or parse_zone(conf.get(_ZONE_KEY, "UTC"))
        except ValueError as error:
            raise ConfigError(f"{_ZONE_KEY}: {error} Or set source.timezone.") from error
        return Source(settings, selection, stores, partial(self._sqs, conf, selection), zone)

    def store(self, url: str) -> Store:
        """Of a place outside the source."""
        return store_for(url, bucket_access(self.settings, self.conf, bucket_and_key(url)[0]))

    def queue_probes(self, source: Source) -> dict[str, Probe]:
        if source.selection.listed:
            return {}
        from icefeed.clouds.aws.provisioning.cloud import Cloud
        from icefeed.clouds.aws.provisioning.diagnosis import diagnose_queue, diagnose_rule

        selection, where = source.selection, (self.settings, self.conf, _bucket(source.selection))
        cloud = Cloud(bucket_access(*where), queue_access(*where), give_up_after_seconds=0)
        return {
            "queue": lambda: diagnose_queue(
                self._sqs(self.conf, selection), selection, source.store
            ),
            "rule": lambda: diagnose_rule(self._sqs(self.conf, selection), selection, cloud),
        }

    def probe_engine(self) -> str:
        """Spark's own jars are checked when it starts."""
        if (why := self._why_spark(is_question=False)) is None:
            return "local, unless the table or its catalog needs Spark"
        version = checked_spark()
        if not (self._spark or is_submitted()):
            supported("Spark", version := installed_spark())
            find_java(version)
        return f"Spark {version}, because {why}"

    def try_location(self) -> str:
        """For a table that does not exist yet."""
        to, choice = self.settings.destination, choose_catalog(self.settings, self.conf)
        properties, url = choice.properties(self.conf), f"{(to.location or '').rstrip('/')}/_probe"
        # Any other catalog may hand out keys of its own, or leave the files to Hadoop.
        is_known = (
            to.format == "delta" or choice.embedded_database or properties.get("type") == "glue"
        )
        if not (is_s3(url) and is_known):
            return ""
        s3a = s3a_options(choice.options | self.conf, bucket_and_key(url)[0])
        with suppress(NeedsSpark):
            access = from_iceberg(properties) if to.format == "iceberg" else from_s3a(s3a)
            put(store := store_for(url, access), url, b"")
            store.delete(url)
            return f"; {to.location} can be written"
        return ""

    def register_tables(self) -> list[str]:
        """In an embedded catalog that has lost them."""
        from icefeed.engines.local.catalog import LocalCatalog

        to, choice = self.settings.destination, choose_catalog(self.settings, self.conf)
        if not choice.embedded_database:
            raise ConfigError(
                "--tables is for the embedded catalog. Register tables in yours with its own tools."
            )
        check_exists(choice, creates=True)
        names, places = [to.table + suffix for suffix in SUFFIXES], locations_of(to)
        with closing(LocalCatalog(choice, self.conf, to.namespace, writes=False)) as catalog:
            registered = [catalog.full_name(n) for n in names if catalog.register(n, places.get(n))]
            find_existing(self.settings, catalog)
        return registered

    def _why_spark(self, is_question: bool) -> str | None:
        settings = self.settings
        if settings.engine == "local":
            return None
        if self._is_given:
            return "a session was passed"
        if is_submitted():
            return "spark-submit has started the job"
        if is_question:
            return hadoop_configured()
        if settings.engine == "spark":
            return "`engine` says so"
        running = "a session is running" if self._spark else None
        return settings.need_for_spark or running or where_configured(settings.spark)

    @contextmanager
    def local(self, purpose: Purpose) -> Iterator[Engine]:
        from icefeed.engines.local.engine import LocalEngine

        settings, creates = self.settings, purpose in _CREATING
        with closing(
            self.retry.call(lambda: LocalEngine(settings, self.conf, purpose != "ask", creates))
        ) as engine:
            if creates:
                engine.warm(*self.worker_modules)
            if purpose != "ask":  # So that the first line of the log names the right engine.
                self.retry.call(lambda: engine.catalog.find(settings.destination.table))
            yield engine

    @property
    def worker_modules(self) -> list[str]:
        source = self.settings.source
        return ["icefeed.clouds.aws.s3"] if source.queue or is_s3(source.file.path or "") else []

    def _sqs(self, conf: Mapping[str, str], selection: Selection) -> "Sqs":
        from icefeed.clouds.aws.sqs import Sqs

        queue = self.settings.source.queue
        url = queue.url if queue else None
        assert url
        return Sqs(url, queue_access(self.settings, conf, _bucket(selection)))


def _bucket(selection: Selection) -> str:
    return bucket_and_key(selection.folders[0].root)[0] if selection.folders else ""
