"""What `check --connect` tries. Each probe says what it found, or raises with the remedy."""

from collections.abc import Callable, Mapping
from functools import partial

from icefeed.config.settings import Settings
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.selection import Selection
from icefeed.errors import IcefeedError
from icefeed.job.source import Source
from icefeed.provisioning.cloud import Cloud, Missing
from icefeed.provisioning.diagnosis import diagnose_queue, diagnose_rule
from icefeed.storage.s3 import S3Store

Probe = Callable[[], str]


def probes(settings: Settings, spark_conf: Mapping[str, str]) -> dict[str, Probe]:
    source = Source(settings, spark_conf)
    selection = source.selection
    found: dict[str, Probe]
    if isinstance(selection, Selection):
        found = {"source": partial(_folder, source, selection)}
    else:
        found = {
            "queue": lambda: diagnose_queue(source.sqs(), selection, S3Store(source.access)),
            "rule": partial(_rule, source, selection),
            "source": partial(_folders, source, selection),
        }
    return found | {"catalog": partial(_catalog, settings)}


def _folder(source: Source, selection: Selection) -> str:
    file = next((f for f in selection.files(source.store) if f.size), None)
    if file is None:
        return f"{selection.source} can be listed, and has no file to load yet"
    with source.store.open(file) as stream:
        stream.read(1)
    return f"{selection.source} can be listed and read"


def _folders(source: Source, inclusion: Inclusion) -> str:
    listed = [inclusion.backfill] if inclusion.backfill else []
    folders = {folder.source: folder for folder in (*inclusion.folders, *listed)}
    try:
        found = [_folder(source, folder) for folder in folders.values()]
    except IcefeedError as error:
        if not inclusion.is_guessing:
            raise
        return f"not checked, because source.file.path may be only a placeholder: {error}"
    return "; ".join(found) or "not checked, because the config names no folder"


def _rule(source: Source, inclusion: Inclusion) -> str:
    try:
        cloud = Cloud(source.access, source.queue_access, give_up_after_seconds=0)
        return diagnose_rule(source.sqs(), inclusion.folders, cloud)
    except Missing:
        if not inclusion.is_guessing:
            raise
        return "not checked, because the bucket of source.file.path does not exist"


def _catalog(settings: Settings) -> str:
    from icefeed.job.inspection import inspect_destination

    return inspect_destination(settings).summary
