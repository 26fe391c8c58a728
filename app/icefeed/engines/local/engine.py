"""The local engine: appends to Iceberg from one machine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.engines.catalogs import check_exists, choose_catalog, own_places
from icefeed.engines.iceberg.client import open_client
from icefeed.engines.local.catalog import LocalCatalog
from icefeed.engines.local.pool import Pool, usable_cores
from icefeed.engines.resources import Resources
from icefeed.engines.spark.conf import hadoop_configured
from icefeed.errors import NeedsSpark
from icefeed.feed.engine import Staging, Writer
from icefeed.retry import Retry
from icefeed.storage.files import is_s3
from icefeed.tables.iceberg.layout import check_place
from icefeed.worker.warming import warm

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


class LocalEngine:
    """Raises NeedsSpark when it meets what it cannot do, and has then committed none of it."""

    sql = None

    def __init__(
        self,
        settings: Settings,
        conf: Mapping[str, str],
        writes: bool,
        creates: bool,
        shared: Resources,
    ) -> None:
        choice, to = choose_catalog(settings, conf), settings.destination
        if to.format == "delta":
            raise NeedsSpark("destination.format is delta")
        check_place(to.location or "")
        if (
            writes
            and choice.embedded_database
            and is_s3(to.location or "")
            and (why := hadoop_configured())
        ):
            raise NeedsSpark(f"{why}, which may say how to encrypt")
        check_exists(choice, creates)
        self.conf = conf
        self.own_places = own_places(settings, choice, conf)
        self.cores = usable_cores()
        properties = choice.properties(conf)
        client = shared.get(
            (choice.name, *sorted(properties.items())),
            lambda: closing(open_client(choice.name, properties)),
        )
        self._open_catalog = partial(LocalCatalog, choice, conf, to.namespace, writes, client)
        self.catalog = self._open_catalog()
        self._upkeep: LocalCatalog | None = None
        self._pool = shared.get(Pool, lambda: closing(Pool(self.cores)))
        self._in_hand: list[Future[Any]] = []

    def warm(self, *modules: str) -> None:
        self._pool.warm(partial(warm, *modules))

    def map(self, function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        return self._pool.map(function, tasks, self._in_hand)

    def progress(self) -> tuple[int, int]:
        futures = self._in_hand.copy()
        return sum(future.done() for future in futures), len(futures)

    def writer(self, staging: Staging) -> Writer:
        raise NeedsSpark("the batch's rows must pass through SQL")

    @contextmanager
    def repeating(
        self, load: Callable[[Candidates], None], retry: Retry
    ) -> Iterator[Callable[[Candidates | None], None]]:
        yield lambda candidates: None if candidates is None else load(candidates)

    def upkeep_catalog(self) -> LocalCatalog:
        self._upkeep = self._upkeep or self._open_catalog()
        return self._upkeep

    def cancel_upkeep(self) -> None:
        if self._upkeep:
            self._upkeep.stop_upkeep.set()
