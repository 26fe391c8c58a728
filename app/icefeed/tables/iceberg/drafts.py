"""A rebuild's draft on Iceberg, for both engines."""

from collections.abc import Mapping, Sequence
from typing import Any

from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.tables.iceberg import definitions
from icefeed.tables.iceberg.table import IcebergTable, StagedDraft
from icefeed.tables.staged import Staged
from icefeed.tables.table import Table, draft_name


class IcebergDraft:
    """A draft whose metadata is in memory, and whose files lie in the original's folders."""

    def __init__(
        self,
        original: IcebergTable,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
    ) -> None:
        self._restored_keys = list(properties)
        self._original = original
        self._info = original.info()
        self._head_id = original.head_id()
        self._metadata = original.metadata()
        self._draft = original.in_memory(
            definitions.draft_metadata(self._metadata, schema, partitions, properties)
        )
        self._draft.name = draft_name(original.name)
        self.table: Table = self._draft
        self._data_urls: set[str] = set()
        """The data files that are still the draft's own, and that `close` deletes."""

    def add(self, staged: Staged) -> None:
        self._draft.commit_unmarked(staged)
        self._sync_data_files()

    def stage_replacement(self, job: str, batch: int) -> StagedDraft:
        definition = definitions.definition_from_draft(self._draft.metadata(), self._metadata)
        definitions.check_other_branches(self._metadata, definition, self._original.name)
        definition = definitions.with_way_back(
            definition, self._metadata, job, batch, self._restored_keys
        )
        return StagedDraft(
            self._info, self._hand_over_files(), definition, self._head_id, replaces_all=True
        )

    def stage_addition(self) -> StagedDraft:
        definition = None
        if self._draft.info().schema != self._info.schema:
            definition = definitions.definition_from_draft(self._draft.metadata(), self._metadata)
        return StagedDraft(self._info, self._hand_over_files(), definition)

    def close(self) -> None:
        self._draft.remove([*self._data_urls, *self._draft.manifest_urls()])
        self._draft.release()

    def _hand_over_files(self) -> dict[str, Any]:
        """Returns the draft's data files, which `close` will then leave alone."""
        files = self._sync_data_files()
        self._data_urls.clear()
        return files

    def _sync_data_files(self) -> dict[str, Any]:
        """Returns the draft's data files, and deletes those that a merge has written again."""
        files = self._draft.data_files()
        self._draft.remove(sorted(self._data_urls - files.keys()))
        self._data_urls = set(files)
        return files
