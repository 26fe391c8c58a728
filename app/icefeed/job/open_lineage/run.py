"""The events of one run of a feed."""

import os
import time
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from openlineage.client import facet_v2 as facets
from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.uuid import generate_new_uuid

from icefeed import __version__
from icefeed.config.settings import Settings
from icefeed.errors import Stopped
from icefeed.feed.report import Result
from icefeed.job.failures import cause_without_values
from icefeed.job.open_lineage import datasets
from icefeed.job.open_lineage.parent import parent_facet
from icefeed.job.open_lineage.sender import Sender
from icefeed.schema.types import Struct
from icefeed.tables.table import Table

PRODUCER = f"urn:icefeed:{__version__}"
RUNNING_EVERY_SECONDS = 60.0


class ReportedRun:
    """A run whose START has been reported. Each later event has its totals so far."""

    def __init__(self, settings: Settings, result: Result, once: bool) -> None:
        """`result` is the feed's own, which its batches add to."""
        self._settings = settings
        self._result = result
        self._once = once
        self._id = str(generate_new_uuid())
        self._parent = parent_facet(PRODUCER)
        self._sources = datasets.source_names(settings)
        self._table: tuple[datasets.Name, Struct] | None = None
        # A feed that is started again keeps its result.
        self._counts_before = _counts(result)
        self._batch_before = result.batch
        self._reported_batch = result.batch
        self._running_due_at = 0.0
        self._sender = Sender()
        self._send(RunState.START)

    def note_table(self, table: Table) -> None:
        """Notes the table as it is now, since it is closed by the time that the run ends."""
        self._table = datasets.table_name(table), table.info().schema

    def after_trigger(self) -> None:
        """Reports the progress of a job that keeps running, if it has made any, now and then."""
        if self._result.batch != self._reported_batch and time.monotonic() >= self._running_due_at:
            self._reported_batch = self._result.batch
            self._running_due_at = time.monotonic() + RUNNING_EVERY_SECONDS
            self._send(RunState.RUNNING)

    def end(self, failure: BaseException | None) -> None:
        """Reports the end. A request to stop completes only a job that keeps running."""
        if failure is None:
            self._send(RunState.COMPLETE)
        elif isinstance(failure, Stopped):
            self._send(RunState.ABORT if self._once else RunState.COMPLETE)
        else:
            self._send(RunState.FAIL, cause_without_values(failure))
        self._sender.close()

    def _send(self, state: RunState, error: str | None = None) -> None:
        run_facets: dict[str, Any] = {}
        if self._parent:
            run_facets["parent"] = self._parent
        if error:
            run_facets["errorMessage"] = facets.error_message_run.ErrorMessageRunFacet(
                error, "python", producer=PRODUCER
            )
        job_type = facets.job_type_job.JobTypeJobFacet(
            "BATCH" if self._once else "STREAMING", "ICEFEED", "JOB", producer=PRODUCER
        )
        namespace = os.environ.get("OPENLINEAGE_NAMESPACE") or "default"
        counts = _counts(self._result) - self._counts_before
        event = RunEvent(
            eventType=state,
            eventTime=datetime.now(UTC).isoformat(),
            producer=PRODUCER,
            run=Run(self._id, run_facets),
            job=Job(namespace, self._settings.job, {"jobType": job_type}),
            inputs=self._inputs(counts),
            outputs=self._outputs(counts),
        )
        self._sender.send(event)

    def _inputs(self, counts: Counter[str]) -> list[InputDataset]:
        input_facets: dict[str, Any] = {}
        if self._table and len(self._sources) == 1:  # The counts are not kept by folder.
            statistics = facets.input_statistics_input_dataset.InputStatisticsInputDatasetFacet
            input_facets["inputStatistics"] = statistics(
                rowCount=counts["read"], fileCount=counts["files"], producer=PRODUCER
            )
        return [InputDataset(*name, inputFacets=input_facets) for name in self._sources]

    def _outputs(self, counts: Counter[str]) -> list[OutputDataset]:
        if not self._table:
            return []
        name, schema = self._table
        table_facets: dict[str, Any] = {
            "schema": facets.schema_dataset.SchemaDatasetFacet(
                datasets.schema_fields(schema), producer=PRODUCER
            ),
            "storage": facets.storage_dataset.StorageDatasetFacet(
                self._settings.destination.format, producer=PRODUCER
            ),
        }
        if self._result.batch != self._batch_before and self._result.snapshot_id is not None:
            table_facets["version"] = facets.dataset_version_dataset.DatasetVersionDatasetFacet(
                str(self._result.snapshot_id), producer=PRODUCER
            )
        statistics = facets.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet(
            rowCount=counts["written"], producer=PRODUCER
        )
        output_facets: dict[str, Any] = {"outputStatistics": statistics}
        return [OutputDataset(*name, facets=table_facets, outputFacets=output_facets)]


def _counts(result: Result) -> Counter[str]:
    written = result.rows_loaded
    if result.rows_inserted is not None:
        written = result.rows_inserted + (result.rows_updated or 0)
    read = result.rows_loaded + result.rows_rejected + result.rows_filtered
    return Counter(files=result.file_count, read=read, written=written)
