"""Gives a feed its engine and its cloud. Each is imported only once it is chosen."""

import logging
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from icefeed.clouds.stores import STORE_MODULES, queue_for, source_store
from icefeed.config.load import not_local
from icefeed.config.settings import Settings
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.engines.catalogs import check_exists, choose_catalog
from icefeed.engines.resources import Resources
from icefeed.engines.spark.conf import (
    callers_session,
    checked_spark,
    hadoop_configured,
    is_submitted,
    known_conf,
    where_configured,
)
from icefeed.errors import ConfigError, IcefeedError, NeedsSpark, NoCatalogYet
from icefeed.extras import lacking
from icefeed.feed.engine import Engine
from icefeed.feed.schema.opening import find_existing
from icefeed.feed.source import Source
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.schema.zones import parse_zone
from icefeed.storage.files import bucket_and_key
from icefeed.storage.store import Store

_T = TypeVar("_T")
_importing = threading.Lock()
_ZONE_KEY = "spark.sql.session.timeZone"

Purpose = Literal["ask", "correct", "load", "keep_loading"]
_CREATING: tuple[Purpose, ...] = ("load", "keep_loading")


class Wiring:
    """For one call of the API. `spark` is the session that its caller has passed."""

    def __init__(
        self,
        settings: Settings,
        spark: Any,
        retry: Retry,
        waits: bool = True,
        places: Places | None = None,
        shared: Resources | None = None,
    ) -> None:
        """`waits` for the lease of a table that takes one writer, if its holder seems dead.

        One of several feeds is given the `places` of all, and what they have `shared`.
        """
        self.places = places or Places()
        self._shared = shared
        self._waits = waits
        self.settings = settings
        self.retry = retry
        self._is_given = spark is not None
        self.session = callers_session() if spark is None else spark

    @cached_property
    def conf(self) -> dict[str, str]:
        return known_conf(self.settings.spark, self.session)

    def with_engine(self, purpose: Purpose, work: Callable[[Engine], _T]) -> _T:
        """The local engine commits nothing that it cannot finish, so Spark can take over."""
        settings, is_question = self.settings, purpose == "ask"
        level = logging.DEBUG if is_question else logging.INFO
        if (why := self.why_spark(is_question)) is None:
            try:
                with self.local(purpose) as engine:
                    why = "`engine` says so" if settings.engine == "local" else None
                    log.log(level, "The engine is local, because %s.", why or "nothing needs Spark")
                    return work(engine)
            except NeedsSpark as need:
                if settings.engine == "local":
                    raise ConfigError.at("engine", not_local(str(need))) from None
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
        with (
            _importing
        ):  # PySpark's modules import each other, so a second thread sees half of one.
            checked_spark()
            from icefeed.engines.spark.engine import SparkEngine
            from icefeed.engines.spark.session import open_session

        creates, keeps_running = purpose in _CREATING, purpose == "keep_loading"
        opening = partial(
            open_session, given=self.session, creates=creates, keeps_running=keeps_running
        )
        with _without_fallback(), ExitStack() as until:
            turn = None
            if (shared := self._shared) and shared.feeds:
                # Delta's extension can only be given at Spark's start. Iceberg can do without.
                deltas = (one for one in shared.feeds if one.destination.format == "delta")
                first = self.settings if self.session else next(deltas, self.settings)
                shared.get(SparkEngine, lambda: opening(first, is_for_many=True))
                turn = partial(shared.turn, self.retry)
            session = until.enter_context(opening(self.settings))
            guard, to = None, self.settings.destination
            if to.format == "delta" and purpose != "ask":
                from icefeed.engines.spark.delta.one_writer import Guard

                conf = session.choice.options | session.conf
                guard = until.enter_context(closing(Guard(to.table, conf, self.retry, self._waits)))
            yield SparkEngine(self.settings, session, until, guard, turn)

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
                    self.settings.model_copy(update={"destination": to}), self.session, self.retry
                )
                engine = stack.enter_context(scratch.spark("load"))
            yield engine

    def source(self, engine: Engine | None = None) -> Source:
        settings, conf = self.settings, engine.conf if engine else self.conf
        selection = Selection.of(settings, self.places)
        self.places.add_written(*engine.own_places if engine else ())
        where = settings, conf, bucket_of(selection)
        try:
            zone = settings.source.timezone or parse_zone(conf.get(_ZONE_KEY, "UTC"))
        except ValueError as error:
            raise ConfigError.at(_ZONE_KEY, f"{error} Or set source.timezone.") from error
        return Source(
            settings, selection, partial(source_store, *where), partial(queue_for, *where), zone
        )

    def store(self, url: str) -> Store:
        """Of a place outside the source."""
        return source_store(self.settings, self.conf, bucket_and_key(url)[0], url)

    def register_tables(self) -> list[str]:
        """In an embedded catalog that has lost them."""
        from icefeed.engines.local.catalog import LocalCatalog

        to, choice = self.settings.destination, choose_catalog(self.settings, self.conf)
        if not choice.embedded_database:
            raise ConfigError(
                "--tables is for the embedded catalog. Register tables in yours with its own tools."
            )
        check_exists(choice, creates=True)
        with (
            _without_fallback(),
            closing(LocalCatalog(choice, self.conf, to.namespace, writes=False)) as catalog,
        ):
            registered = catalog.register_all()
            find_existing(self.settings, catalog)
        return registered

    def why_spark(self, is_question: bool) -> str | None:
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
        running = "a session is running" if self.session else None
        return settings.need_for_spark or running or where_configured(settings.spark)

    @contextmanager
    def local(self, purpose: Purpose) -> Iterator[Engine]:
        from icefeed.engines.local.engine import LocalEngine

        settings, creates = self.settings, purpose in _CREATING
        with nullcontext(self._shared) if self._shared else Resources() as shared:
            engine = self.retry.call(
                lambda: LocalEngine(settings, self.conf, purpose != "ask", creates, shared)
            )
            if creates:
                engine.warm(*self.worker_modules)
            if purpose != "ask":  # So that the first line of the log names the right engine.
                self.retry.call(lambda: engine.catalog.find(settings.destination.table))
            yield engine

    @property
    def worker_modules(self) -> list[str]:
        cloud = self.settings.source.cloud
        return [STORE_MODULES[cloud]] if cloud and not (cloud != "s3" and lacking(cloud)) else []


@contextmanager
def _without_fallback() -> Iterator[None]:
    """Turns NeedsSpark into a failure, where no other engine can take over."""
    try:
        yield
    except NeedsSpark as need:
        raise IcefeedError(
            f"This step reads the catalog or its tables from Python, which cannot, because {need}. "
            "Change that, or use a catalog of your own."
        ) from need


def bucket_of(selection: Selection) -> str:
    return bucket_and_key(selection.folders[0].root)[0] if selection.folders else ""
