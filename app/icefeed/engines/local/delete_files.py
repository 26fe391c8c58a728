"""Drops the delete files that no longer apply to any data file, which pyiceberg cannot do."""

from collections.abc import Container
from uuid import uuid4

from pyiceberg import manifest
from pyiceberg.manifest import ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.table import Table as Handle
from pyiceberg.table.snapshots import Operation, Snapshot, Summary, UpdateMetrics
from pyiceberg.table.snapshots import update_snapshot_summaries as with_totals
from pyiceberg.table.update import AddSnapshotUpdate, UpdatesAndRequirements
from typing_extensions import override

from icefeed.engines.local.snapshots import NullableSpec, new_snapshot, schema_for


class _DeleteManifestWriter(manifest.ManifestWriterV2):
    """Writes a manifest of delete files, where pyiceberg's writer knows only data files."""

    @override
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    @override
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


def without_dangling_deletes(
    handle: Handle, needed: Container[str]
) -> UpdatesAndRequirements | None:
    """Returns a change that keeps only the `needed` delete files, or None if there is no other."""
    head = handle.current_snapshot()
    if head is None:
        return None
    affected: dict[ManifestFile, list[ManifestEntry]] = {}
    dropped = UpdateMetrics()
    for listed in head.manifests(handle.io):
        if listed.content != ManifestContent.DELETES:
            continue
        entries = listed.fetch_manifest_entry(handle.io)
        for entry in entries:
            if entry.data_file.file_path not in needed:
                affected[listed] = entries
                dropped.remove_file(entry.data_file)
    if not affected:
        return None

    # A commit of no files has the right parent, time and requirements. Its manifests are replaced.
    (addition, *updates), requirements = new_snapshot(handle, [], is_compaction=True)
    assert isinstance(addition, AddSnapshotUpdate)
    snapshot = addition.snapshot
    manifests = [
        _rewrite_manifest(handle, snapshot, listed, affected[listed], needed)
        if listed in affected
        else listed
        for listed in list(manifest.read_manifest_list(handle.io.new_input(snapshot.manifest_list)))
    ]
    with manifest.write_manifest_list(
        handle.format_version,
        handle.io.new_output(snapshot.manifest_list),
        snapshot.snapshot_id,
        snapshot.parent_snapshot_id,
        snapshot.sequence_number,
        "gzip",
    ) as writer:
        writer.add_manifests(manifests)
    # pyiceberg refuses to compute the totals of a replacement.
    counts = with_totals(Summary(Operation.OVERWRITE, **dropped.to_dict()), head.summary)
    summary = Summary(Operation.REPLACE, **counts.additional_properties)
    addition = AddSnapshotUpdate(snapshot=snapshot.model_copy(update={"summary": summary}))
    return (addition, *updates), requirements


def _rewrite_manifest(
    handle: Handle,
    snapshot: Snapshot,
    old: ManifestFile,
    entries: list[ManifestEntry],
    needed: Container[str],
) -> ManifestFile:
    """Writes a manifest again, with the delete files that are not `needed` marked as removed."""
    url = handle.location_provider().new_metadata_location(f"{uuid4()}-m0.avro")
    spec = handle.specs()[old.partition_spec_id]
    writer = _DeleteManifestWriter(
        NullableSpec(*spec.fields, spec_id=spec.spec_id),
        schema_for(spec, handle.metadata) or handle.schema(),
        handle.io.new_output(url),
        snapshot.snapshot_id,
        "gzip",
    )
    with writer:
        for entry in entries:
            if entry.data_file.file_path in needed:
                writer.existing(entry)
            else:
                writer.delete(entry)
    return writer.to_manifest_file()
