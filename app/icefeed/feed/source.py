"""The source that the settings describe: where it is, how to reach it and how to read it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, tzinfo

from icefeed.config.settings import FileSettings, QueueSettings, Settings
from icefeed.discovery.paths.folder import Folder, has_hidden_name
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.queue import Queue
from icefeed.discovery.spark_output import SparkOutputLog
from icefeed.errors import AccessDenied
from icefeed.extras import require
from icefeed.formats.plan import Deletes, FormatOptions, Policy, PythonTransform, ReadPlan
from icefeed.formats.rows.inference import Inferred, infer
from icefeed.formats.rows.sample import Sample, take_sample
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import HIDDEN_NAME, OUTSIDE_PATH, UNCOMMITTED
from icefeed.logs import log
from icefeed.schema.binding import overlaid
from icefeed.schema.types import Field, Struct
from icefeed.storage.files import SourceFile, is_local, local_path
from icefeed.storage.local import LocalStore, no_such_path
from icefeed.storage.store import Stores


class Source:
    """It knows no cloud: that gives it `stores` and `open_queue`."""

    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        stores: Stores,
        open_queue: Callable[[], Queue],
        zone: tzinfo,
    ) -> None:
        source = settings.source
        if source.file.format in ("xlsx", "xml"):
            require(source.file.format, "source.file.format")
        self.selection = selection
        self.stores = stores
        self.store = stores(selection.root)
        self._may_be_cleared = (
            is_local(selection.root) and settings.cleared_after_seconds is not None
        )
        if self._may_be_cleared:
            self.store = LocalStore(may_lack=selection.root)
        self._was_one_file = False
        self.open_queue = open_queue
        self.zone = zone
        self.names_zone = source.timezone is not None or zone != UTC
        """Whether the config, or Spark's session, says which zone the files' times are in."""
        self.spark_output = SparkOutputLog(self.store)
        self.options = replace(
            _format_options(source.file, source.queue),
            changes=source.changes,
            deletes=_deletes(settings) if source.changes else None,
        )
        self._policy = Policy(
            source.new_fields,
            source.bad_rows,
            source.max_bad_ratio,
            source.missing_fields,
            settings.keeps_text,
            names_zone=self.names_zone,
        )
        self._path_pattern = source.file.path_pattern
        self._overlay = source.overlay
        self._is_real = False

    def check(self) -> None:
        """Raises if the path to list is missing, cannot be listed, or is part of a table."""
        selection = self.selection
        if listed := selection.listed or selection.backfill:
            next(iter(self.store.list(listed.root, lambda _folder: False)), None)
        self.check_not_a_table()

    @property
    def is_missing(self) -> bool:
        """Whether the path is gone, and may have been a single file that was cleared away."""
        return self._may_be_cleared and not os.path.exists(local_path(self.selection.root))

    def check_was_cleared(self, ledger: Ledger | None) -> None:
        """Raises if the path is missing, unless the ledger knows it as a file, which may return."""
        if self._was_one_file or not self.is_missing:
            return
        self._was_one_file = bool(ledger and ledger.entries().rows([self.selection.root]))
        if not self._was_one_file:
            raise no_such_path(local_path(self.selection.root))

    def check_not_a_table(self) -> None:
        selection = self.selection
        for folder in selection.folders:
            self.spark_output.check_not_in_a_table(
                folder.root, is_listed=folder is selection.listed
            )

    def left_out(self, files: Sequence[SourceFile]) -> dict[SourceFile, str]:
        """Those that are not to be read, whatever the ledger holds, each with the reason."""
        selection = self.selection
        reasons = dict.fromkeys(self.spark_output.uncommitted(files), UNCOMMITTED)
        if not selection.takes_hidden_names:
            reasons |= {file: HIDDEN_NAME for file in files if has_hidden_name(file.url)}
        if selection.path:
            beside = [file for file in files if selection.is_outside_path(file.url)]
            if beside and self._holds_anything(selection.path):
                reasons |= dict.fromkeys(beside, OUTSIDE_PATH)
        return reasons

    def _holds_anything(self, path: Folder) -> bool:
        """Otherwise it is a placeholder, as in the configs of the IOMETE job."""
        try:
            self._is_real = self._is_real or any(self.store.list(path.root, lambda _folder: True))
        except AccessDenied as denial:
            log.info("source.file.path is taken for a placeholder. %s", denial)
        return self._is_real

    def plan(
        self,
        schema: Struct,
        extra_fields: tuple[Field, ...] = (),
        transform: PythonTransform | None = None,
    ) -> ReadPlan:
        where = (self.zone, self.selection.root)
        return ReadPlan(
            self.options, schema, *where, self._policy, self._path_pattern, extra_fields, transform
        )

    def sample(self, files: Sequence[SourceFile]) -> Sample:
        return take_sample(files, self.stores, self.plan(Struct(())))

    def inferred(self, sample: Sample) -> Inferred | None:
        for file, error in sample.failures:
            log.warning(
                "%s is left out of the sample: %s.", file.url, self._policy.told(str(error))
            )
        return infer(sample, self.stores, self.plan(Struct(())))

    def infer(self, files: Sequence[SourceFile]) -> Struct | None:
        """The fields of a new table."""
        if (found := self.inferred(self.sample(files))) is None:
            return None
        # A table cannot remember a format, so each file's own values will have to show it.
        schema = Struct(tuple(replace(field, format=None) for field in found.schema.fields))
        return overlaid(schema, self._overlay) if self._overlay else schema


def _deletes(settings: Settings) -> Deletes:
    to, transform = settings.destination, settings.transform
    return Deletes(
        needs=(*to.keys, to.order_by) if to.order_by else to.keys,
        are_transformed=bool(transform.where or transform.sql or transform.python),
        are_stored=to.soft_delete and settings.source.changes == "dms",
    )


def _format_options(file: FileSettings, queue: QueueSettings | None) -> FormatOptions:
    csv, records_path = file.csv, file.json_options.records_path
    return FormatOptions(
        file.format,
        queue.header if queue else file.header,
        by_position=csv.columns_by == "position",
        has_queue=queue is not None,
        encoding=file.encoding or csv.encoding,
        is_ragged=csv.ragged == "allow",
        records_path=tuple(records_path.removeprefix("$.").split(".")) if records_path else (),
        exclude=file.exclude,
        **file.text.model_dump(),
        **file.xlsx.model_dump(),
        **file.xml.model_dump(),
        **csv.model_dump(exclude={"columns_by", "ragged", "encoding"}),
    )
