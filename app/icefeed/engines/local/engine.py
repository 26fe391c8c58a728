"""The local engine: appends to Iceberg and merges into it, from one machine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import DEFAULT_BATCH_BYTES, Candidates
from icefeed.engines.catalogs import check_own_catalog, choose_catalog, own_places
from icefeed.engines.iceberg.client import open_client
from icefeed.engines.installation import hadoop_configured
from icefeed.engines.local.catalog import LocalCatalog
from icefeed.engines.local.merging import changing, records
from icefeed.engines.local.merging.lost_keys import some_keys_not_in
from icefeed.engines.local.merging.merger import explaining_deaths
from icefeed.engines.local.merging.writer import MergeWriter
from icefeed.engines.local.pool import shared_pool, usable_cores
from icefeed.engines.local.scanning import stream_rows
from icefeed.engines.local.table import LocalTable
from icefeed.engines.resources import Resources
from icefeed.errors import NeedsSpark
from icefeed.feed.engine import RowFilter, Staging, Writer
from icefeed.retry import Retry
from icefeed.storage.files import is_s3
from icefeed.tables.iceberg.layout import check_place
from icefeed.tables.table import Table
from icefeed.worker.warming import warm

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


class LocalEngine:
    """The `Engine` that runs tasks in worker processes, and reaches Iceberg through pyiceberg.

    It raises NeedsSpark when it meets what it cannot do, and has then committed none of it.
    """

    sql = None

    def __init__(
        self,
        settings: Settings,
        conf: Mapping[str, str],
        writes: bool,
        creates: bool,
        resources: Resources,
    ) -> None:
        """Opens the catalog. `writes` if the tables will be changed, `creates` if it may be new."""
        choice = choose_catalog(settings, conf)
        destination = settings.destination
        if destination.format == "delta":
            raise NeedsSpark("destination.format is delta")
        location = destination.location or ""
        check_place(location)
        writes_to_s3 = writes and choice.embedded_database and is_s3(location)
        if writes_to_s3 and (why := hadoop_configured()):
            raise NeedsSpark(f"{why}, which may say how to encrypt")
        check_own_catalog(choice, creates)
        self._destination = destination
        self.conf = conf
        self.own_places = own_places(settings, choice, conf)
        self.cores = usable_cores()
        self.default_batch_bytes = DEFAULT_BATCH_BYTES
        properties = choice.properties(conf)
        client = resources.get(
            (choice.name, *sorted(properties.items())),
            lambda: closing(open_client(choice.name, properties)),
        )
        self._open_catalog = partial(
            LocalCatalog, choice, conf, destination.namespace, writes, client
        )
        self.catalog = self._open_catalog(self.map)
        self._upkeep: LocalCatalog | None = None
        self._pool = shared_pool(resources)
        self._running_tasks: list[Future[Any]] = []

    def warm(self, *modules: str) -> None:
        if self._destination.is_keyed:
            modules = (*modules, changing.__name__, records.__name__)
        self._pool.warm(partial(warm, *modules))

    def map(self, function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        return self._pool.map(function, tasks, self._running_tasks)

    def progress(self) -> tuple[int, int]:
        futures = self._running_tasks.copy()
        return sum(future.done() for future in futures), len(futures)

    def writer(self, staging: Staging) -> Writer:
        if reason := staging.columns.reason_for_sql(staging.work.plan.row_schema):
            raise NeedsSpark(reason)
        if not self._destination.is_keyed:
            raise NeedsSpark("the batch's rows must pass through Spark's writer")
        return MergeWriter(self, staging)

    def some_keys_not_in(self, table: Table, other: Table) -> list[str]:
        assert isinstance(table, LocalTable)
        assert isinstance(other, LocalTable)
        with explaining_deaths():
            return some_keys_not_in(self, table, other, self._destination.keys)

    def stream_rows(self, table: Table, row_filter: RowFilter | None) -> Iterator[pa.RecordBatch]:
        assert isinstance(table, LocalTable)
        return stream_rows(table, row_filter)

    @contextmanager
    def triggering(
        self, load: Callable[[Candidates], None], retry: Retry
    ) -> Iterator[Callable[[Candidates | None], None]]:
        def on_trigger(candidates: Candidates | None) -> None:
            if candidates is not None:
                load(candidates)

        yield on_trigger

    def upkeep_catalog(self) -> LocalCatalog:
        if self._upkeep is None:
            self._upkeep = self._open_catalog()
        return self._upkeep

    def cancel_upkeep(self) -> None:
        if self._upkeep:
            self._upkeep.stop_upkeep.set()
