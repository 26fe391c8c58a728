"""Finds what an earlier run of DMS's task has left beside a newer full load.

A load sorts before every change, so such a run's changes would undo its values. The changes that
DMS meets during a load are written after it, so it is the files' own times that tell the two apart.
"""

from collections.abc import Iterable
from datetime import timedelta

from icefeed.discovery.paths.folder import is_in
from icefeed.formats.changes.dms import FULL_LOAD, time_in_name
from icefeed.schema.times import micros_to_datetime
from icefeed.storage.files import SourceFile

_LEEWAY = timedelta(minutes=30)
"""How long it may take until a file that DMS has written is in the source."""


def ends_of_earlier_runs(files: Iterable[SourceFile]) -> dict[str, int]:
    """Maps each folder with a load to the time before which its files are of an earlier run.

    The proof of such a run is a file of changes that is well older than the load's first part. A
    copy may have any time, so a file counts only if it still has the time that its name tells.
    """
    first_parts: dict[str, SourceFile] = {}
    changes = []
    for file in files:
        folder = file.url.rpartition("/")[0]
        if FULL_LOAD.match(file.name):
            first_parts[folder] = min(file, first_parts.get(folder, file), key=lambda f: f.url)
        elif _has_its_first_time(file):
            changes.append(file)
    ends = {}
    for folder, part in first_parts.items():
        times = (file.modified_micros for file in changes if is_in(file.url, folder))
        older = [micros for micros in times if micros < part.modified_micros]
        if older and timedelta(microseconds=part.modified_micros - min(older)) > _LEEWAY:
            ends[folder] = max(older) + 1
    return ends


def _has_its_first_time(file: SourceFile) -> bool:
    named = time_in_name(file.name)
    return named is not None and abs(micros_to_datetime(file.modified_micros) - named) < _LEEWAY
