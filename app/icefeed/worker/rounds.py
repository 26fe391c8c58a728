"""Runs tasks until what is staged holds whole, good files and nothing else."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

from icefeed.errors import IcefeedError, WorkerDied
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece
from icefeed.logs import log
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome, PieceReceipt, TaskReceipt, combine
from icefeed.worker.tasks import Task

_DEATHS_TO_BLAME = 3


class Runner(Protocol):
    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        """Stage the tasks' output and keep it until it is dropped. May raise WorkerDied."""

    def drop(self, receipt: TaskReceipt) -> None: ...


def stage(tasks: Sequence[Task], runner: Runner, plan: ReadPlan) -> list[FileResult]:
    kept: list[TaskReceipt] = []
    failed: dict[SourceFile, FileResult] = {}
    results: dict[SourceFile, FileResult] = {}
    while tasks:
        receipts = kept + _surviving(tasks, runner)
        files = _by_file(receipts)
        results = {file: combine(pieces, plan) for file, pieces in files.items()}
        failed = {
            file: result
            for file, result in results.items()
            if result.outcome in (Outcome.FAILED, Outcome.GONE)
        } | failed
        numbered = {old: new for pieces in files.values() for old, new in _numbered(pieces)}
        kept, redone = [], []
        for receipt in receipts:
            if all(_stands(piece, failed, numbered) for piece in receipt.pieces):
                kept.append(receipt)
                continue
            runner.drop(receipt)
            good = tuple(numbered[p.piece] for p in receipt.pieces if p.piece.file not in failed)
            redone += [Task(good)] if good else []
        tasks = redone
    return list((results | failed).values())


def _stands(
    receipt: PieceReceipt, failed: dict[SourceFile, FileResult], numbered: dict[Piece, Piece]
) -> bool:
    if receipt.piece.file in failed:
        return not receipt.has_output
    # A piece learns its first line from those before it, too late for its own rejects.
    return not receipt.rows_rejected or numbered[receipt.piece] == receipt.piece


def _by_file(receipts: list[TaskReceipt]) -> dict[SourceFile, list[PieceReceipt]]:
    files = defaultdict(list)
    for receipt in receipts:
        for piece in receipt.pieces:
            files[piece.piece.file].append(piece)
    return {file: sorted(pieces, key=lambda p: p.piece.start) for file, pieces in files.items()}


def _numbered(receipts: list[PieceReceipt]) -> list[tuple[Piece, Piece]]:
    first_lines = accumulate((receipt.found.lines for receipt in receipts), initial=1)
    return [
        (receipt.piece, replace(receipt.piece, first_line=line))
        for receipt, line in zip(receipts, first_lines, strict=False)
    ]


def _surviving(tasks: Sequence[Task], runner: Runner, deaths: int = 0) -> list[TaskReceipt]:
    """Run the tasks; if a worker dies, halve them until the piece that kills it stands alone."""
    try:
        receipts = runner.run(tasks)
    except WorkerDied:
        log.warning("A worker died while it read files. Trying again with fewer at a time.")
    else:
        for receipt in receipts:
            if receipt.fault:
                raise receipt.fault
        return receipts

    pieces = tasks[0].pieces
    if len(tasks) > 1:
        halves = [tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]]
    elif len(pieces) > 1:
        halves = [[Task(pieces[: len(pieces) // 2])], [Task(pieces[len(pieces) // 2 :])]]
    elif deaths + 1 < _DEATHS_TO_BLAME:
        return _surviving([Task(pieces)], runner, deaths + 1)
    else:
        return [_blamed(tasks[0], runner)]
    return [receipt for half in halves for receipt in _surviving(half, runner)]


def _blamed(task: Task, runner: Runner) -> TaskReceipt:
    try:
        runner.run([Task(())])
    except WorkerDied as death:
        raise IcefeedError(
            "Python workers die even when they have no file to read. Look at their logs and "
            f"memory. Of the last one: {death}."
        ) from death
    receipt = PieceReceipt(task.pieces[0])
    receipt.failure = FileResult(
        receipt.piece.file,
        Outcome.FAILED,
        "killed_worker",
        f"reading it killed the worker {_DEATHS_TO_BLAME} times; look for a huge or deeply "
        "nested record, or give the workers more memory",
    )
    return TaskReceipt(task.id, [receipt])
