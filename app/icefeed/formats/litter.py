"""Recognises "litter": the files that well-known programs leave beside data.

They are unfinished copies, temporary shards, lock files and success files, in a folder or in an
archive. Each pattern is as narrow as the program's own naming allows, so that data with a similar
name still loads.
"""

import re
from functools import lru_cache

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# What a file inside is, and the pattern of the folder's name.
_FOLDERS = {
    "a temporary shard of Apache Beam": r"beam-temp-[^/]*-(?:\d{32}|(?=\d*[a-f])[0-9a-f]{8,32})",
    "a piece of an upload by gcloud or gsutil": r"(?:gcloud|gsutil)/tmp/parallel_composite_uploads",
    "an uncommitted file of Kafka Connect's HDFS sink": r"\+tmp",
    "in a working folder of Hadoop or Spark": r"_temporary|_spark_metadata",
    "metadata of macOS": r"__MACOSX",
    "in a system folder of Windows": r"(?i:\$RECYCLE\.BIN)|System Volume Information",
    "in a system folder of a NAS": r"@eaDir|#recycle|#snapshot",
}
# What the file is, and the pattern of its whole name.
_NAMES = {
    "a marker": (
        r"_+(?i:(?:success|done|ready|finished|complete|completed|failed|failure|manifest|temporary"
        r"|metadata|common_metadata|(?:started|committed)_\w+)(?:\.(?:crc|json|txt|flag))?)"
    ),
    "a checksum of Hadoop": r"\..*\.crc",
    "an unfinished part of Apache Flink": rf"_.*_tmp_{_UUID}",
    "a lock file of LibreOffice": r"\.~lock\..*#",
    "metadata of macOS": r"\.DS_Store|\._.*",
    "metadata of Windows": r"(?i:Thumbs\.db|desktop\.ini)",
    "the metadata of a query of Athena": rf"{_UUID}\.(?:csv|txt)\.metadata",
    "a file with which AWS has tested its access": (
        r"ELBAccessLogTestFile|ConfigWritabilityCheckFile|aws-programmatic-access-test-object"
    ),
}
# What the file is, and the pattern of its name from the last dot on.
_EXTENSIONS = {
    "an unfinished copy of Hadoop": r"\._COPYING_",
    "an unfinished download of gcloud or gsutil": r"(?<=_)\.g[sz]tmp",
    # Digits and letters of one case could as well be a date or a hash in the name of data.
    "an unfinished download of the AWS CLI or boto3": r"\.(?=.*[a-f])(?=.*[A-F])[0-9a-fA-F]{8}",
    "an unfinished copy of rclone": r"(?<=\.[0-9a-z]{8})\.partial",
    "an unfinished download of a browser": r"\.(?:crdownload|crswap)",
    "the note of Windows on where a download came from": r"(?<=:Zone)\.Identifier",
    "an editor's backup": r"\.\w+~",
}
_WORKBOOK = re.compile(r"\.(?:xls[xmb]?|xlt[xm]?|ods)$", re.IGNORECASE)
# A lock file holds only its owner's name. No workbook is nearly as small.
_WORKBOOK_LOCK_MOST_BYTES = 512
_LOCK_BYTES = (162, 165)


class _Patterns:
    """Tries all the patterns of one dict at once, since a listing asks for each of its files."""

    def __init__(self, by_kind: dict[str, str]) -> None:
        self._kinds = list(by_kind)
        self._combined = re.compile(
            "|".join(f"({pattern})" for pattern in by_kind.values()), re.DOTALL
        )

    def kind_of(self, text: str, start: int = 0) -> str | None:
        match = self._combined.fullmatch(text, start)
        return self._kinds[match.lastindex - 1] if match and match.lastindex else None


_FOLDER_PATTERNS = _Patterns(
    {kind: f"(?:.*/)?(?:{pattern})(?:/.*)?" for kind, pattern in _FOLDERS.items()}
)
_NAME_PATTERNS = _Patterns(_NAMES)
_EXTENSION_PATTERNS = _Patterns(_EXTENSIONS)


def describe_litter(path: str, size: int | None = None) -> str | None:
    """Says what a file is, in words that follow "it is", or returns None if it may be data.

    `path` starts at the source's folder or the archive's top. Office's lock file is known only if
    `size` is given.
    """
    folder, _, name = path.rpartition("/")
    if kind := describe_litter_folder(folder) or _NAME_PATTERNS.kind_of(name):
        return kind
    if name.startswith("~$") and size is not None and _has_size_of_lock(name, size):
        return "a lock file of Microsoft Office"
    dot = name.rfind(".")
    return _EXTENSION_PATTERNS.kind_of(name, dot) if dot > 0 else None


@lru_cache(1024)
def describe_litter_folder(folder: str) -> str | None:
    """Says what every file in this folder is, or returns None if it may hold data."""
    return _FOLDER_PATTERNS.kind_of(folder)


def _has_size_of_lock(name: str, size: int) -> bool:
    if _WORKBOOK.search(name):
        return size <= _WORKBOOK_LOCK_MOST_BYTES
    return size in _LOCK_BYTES
