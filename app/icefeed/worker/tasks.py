"""Packs a batch's files into tasks of about equal size."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from icefeed.config.schemes import cloud_of
from icefeed.formats.chunks import can_be_split
from icefeed.formats.plan import FormatOptions
from icefeed.formats.reader import Piece
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.worker.receipts import FILE_FAULTS

_MB = 1024**2
SPLIT_BYTES = 128 * _MB
_LARGEST_TASK_BYTES = 256 * _MB
# Below this a second task costs more than it saves, and leaves a smaller data file.
_SMALLEST_TASK_BYTES = 4 * _MB
# What opening a file costs, in bytes that could have been read meanwhile.
_LOCAL_OPEN_BYTES = 64 * 1024
_OBJECT_OPEN_BYTES = 256 * 1024


@dataclass(frozen=True)
class Task:
    pieces: tuple[Piece, ...]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def pieces_of(file: SourceFile, options: FormatOptions, store: Store) -> Iterator[Piece]:
    is_json = options.format == "json" and not (options.records_path or options.changes)
    # A manifest's count and checksum are those of the whole file.
    if not is_json or file.declared or file.size <= SPLIT_BYTES or not _is_plain(file, store):
        yield Piece(file)
        return
    step = math.ceil(file.size / math.ceil(file.size / SPLIT_BYTES))
    for start in range(0, file.size, step):
        yield Piece(file, start, min(start + step, file.size))


def ranked(pieces: Sequence[Piece]) -> list[Piece]:
    """In load order: by the file's time, then its path."""
    order = sorted(pieces, key=lambda p: (p.file.modified_micros, p.file.url, p.start))
    return [replace(piece, rank=rank) for rank, piece in enumerate(order)]


def pack(pieces: Sequence[Piece], cores: int) -> list[Task]:
    if not pieces:
        return []
    total = sum(map(_weight, pieces))
    waves = math.ceil(total / (cores * _LARGEST_TASK_BYTES))
    count = max(min(waves * cores, total // _SMALLEST_TASK_BYTES), 1)
    groups: dict[int, list[Piece]] = {}
    before = 0
    for piece in pieces:
        spare = round(_weight(piece) * cores / total) - 1 if piece.size > SPLIT_BYTES else 0
        group = groups.setdefault((before + _weight(piece) // 2) * count // total, [])
        group.append(replace(piece, spare_cores=spare) if spare > 0 else piece)
        before += _weight(piece)
    return [Task(tuple(group)) for group in groups.values()]


def _weight(piece: Piece) -> int:
    return piece.size + (_OBJECT_OPEN_BYTES if cloud_of(piece.file.url) else _LOCAL_OPEN_BYTES)


def _is_plain(file: SourceFile, store: Store) -> bool:
    try:
        with store.open(file) as stream:
            return can_be_split(stream)
    except FILE_FAULTS:
        return False  # Its task meets the same fault, and records it.
