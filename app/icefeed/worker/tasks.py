"""Packs a batch's files into tasks of about equal size."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from icefeed.formats.chunks import can_be_split
from icefeed.formats.plan import FormatOptions
from icefeed.formats.reader import Piece
from icefeed.storage.files import SourceFile, is_local
from icefeed.storage.store import Store
from icefeed.worker.receipts import FILE_FAULTS

_MB = 1024**2
SPLIT_BYTES = 128 * _MB
_LARGEST_TASK_BYTES = 256 * _MB
# With more cores than this, the driver could not hand out tasks of that size fast enough.
_MANY_CORES = 100
# Below this a second task costs more than it saves, and leaves a smaller data file.
_SMALLEST_TASK_BYTES = 4 * _MB
# What opening a file costs, in bytes that could have been read meanwhile.
_LOCAL_OPEN_BYTES = 64 * 1024
_OBJECT_OPEN_BYTES = 256 * 1024


@dataclass(frozen=True)
class Task:
    """The pieces that one worker reads in a row. Their output is kept or dropped together."""

    pieces: tuple[Piece, ...]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def split_file(file: SourceFile, options: FormatOptions, store: Store) -> Iterator[Piece]:
    """Yields a large, plain JSON Lines file in pieces of equal size, and any other file whole."""
    # With a PGP key, even a plain file is searched for a message, from its start to its end.
    is_read_whole = options.records_path or options.changes or options.pgp
    is_json = options.format == "json" and not is_read_whole
    # A manifest's count and checksum are those of the whole file.
    if not is_json or file.declared or file.size <= SPLIT_BYTES or not _is_splittable(file, store):
        yield Piece(file)
        return
    piece_count = math.ceil(file.size / SPLIT_BYTES)
    step = math.ceil(file.size / piece_count)
    for start in range(0, file.size, step):
        yield Piece(file, start, min(start + step, file.size))


def rank_pieces(pieces: Sequence[Piece]) -> list[Piece]:
    """Sorts the pieces into load order, by their file's time and path, and sets their `rank`."""
    order = sorted(pieces, key=lambda p: (p.file.modified_micros, p.file.url, p.start))
    return [replace(piece, rank=rank) for rank, piece in enumerate(order)]


def pack(pieces: Sequence[Piece], cores: int) -> list[Task]:
    """Cuts the pieces, in their order, into tasks of about equal weight that keep all cores busy.

    A large piece is told how many cores would be idle while it is read, so that it can use them.
    """
    if not pieces:
        return []
    total = sum(map(_weight, pieces))
    largest = 2 * _LARGEST_TASK_BYTES if cores > _MANY_CORES else _LARGEST_TASK_BYTES
    waves = math.ceil(total / (cores * largest))
    task_count = max(min(waves * cores, total // _SMALLEST_TASK_BYTES), 1)
    groups: dict[int, list[Piece]] = {}
    weight_before = 0
    for piece in pieces:
        weight = _weight(piece)
        spare_cores = round(weight * cores / total) - 1 if piece.size > SPLIT_BYTES else 0
        # A piece goes to the task in whose share of the total its middle lies.
        group = groups.setdefault((weight_before + weight // 2) * task_count // total, [])
        group.append(replace(piece, spare_cores=spare_cores) if spare_cores > 0 else piece)
        weight_before += weight
    return [Task(tuple(group)) for group in groups.values()]


def _weight(piece: Piece) -> int:
    """Returns what it costs to open and read the piece, in bytes."""
    return piece.size + (_LOCAL_OPEN_BYTES if is_local(piece.file.url) else _OBJECT_OPEN_BYTES)


def _is_splittable(file: SourceFile, store: Store) -> bool:
    try:
        with store.open(file) as stream:
            return can_be_split(stream)
    except FILE_FAULTS:
        return False  # Its task meets the same fault, and records it.
