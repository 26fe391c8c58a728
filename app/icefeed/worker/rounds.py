"""Runs tasks in rounds, until what is staged holds whole, good files and nothing else.

A task's output is kept or dropped whole. So if one of its files fails after rows were written,
the task runs again without that file.
"""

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
from icefeed.worker.receipts import FileResult, Outcome, PieceReceipt, TaskReceipt, combine_pieces
from icefeed.worker.tasks import Task

_DEATHS_TO_BLAME = 3


class Runner(Protocol):
    """Runs tasks on an engine's workers, and holds their output."""

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        """Stages the tasks' output and keeps it until it is dropped. May raise WorkerDied."""

    def drop(self, receipt: TaskReceipt) -> None:
        """Takes one task's output out of what is staged."""


def stage(tasks: Sequence[Task], runner: Runner, plan: ReadPlan) -> list[FileResult]:
    """Returns each file's result, once the runner holds the rows of only the files that load."""
    kept: list[TaskReceipt] = []
    failed: dict[SourceFile, FileResult] = {}
    results: dict[SourceFile, FileResult] = {}
    while tasks:
        receipts = kept + _run_despite_deaths(tasks, runner)
        pieces_by_file = _pieces_by_file(receipts)
        results = {file: combine_pieces(pieces, plan) for file, pieces in pieces_by_file.items()}
        failed_now = {
            file: result
            for file, result in results.items()
            if result.outcome in (Outcome.FAILED, Outcome.GONE)
        }
        failed = failed_now | failed
        numbered: dict[Piece, Piece] = {}
        for pieces in pieces_by_file.values():
            if len(pieces) > 1:
                numbered |= _with_first_lines(pieces)
        kept = []
        next_round = []
        for receipt in receipts:
            if all(_can_keep_output(piece, failed, numbered) for piece in receipt.pieces):
                kept.append(receipt)
                continue
            runner.drop(receipt)
            good = [p.piece for p in receipt.pieces if p.piece.file not in failed]
            if good:
                next_round.append(Task(tuple(numbered.get(piece, piece) for piece in good)))
        tasks = next_round
    return list((results | failed).values())


def _can_keep_output(
    receipt: PieceReceipt, failed: dict[SourceFile, FileResult], numbered: dict[Piece, Piece]
) -> bool:
    """Whether a piece has written no rows of a failed file, and no rejects with wrong lines."""
    piece = receipt.piece
    if piece.file in failed:
        return not receipt.has_output
    # A piece learns its first line from those before it, too late for its own rejects.
    return not receipt.rows_rejected or numbered.get(piece, piece) == piece


def _pieces_by_file(receipts: list[TaskReceipt]) -> dict[SourceFile, list[PieceReceipt]]:
    files = defaultdict(list)
    for receipt in receipts:
        for piece in receipt.pieces:
            files[piece.piece.file].append(piece)
    return {file: sorted(pieces, key=lambda p: p.piece.start) for file, pieces in files.items()}


def _with_first_lines(receipts: list[PieceReceipt]) -> dict[Piece, Piece]:
    """Maps each piece of a file to a copy that knows on which line of the file it starts."""
    first_lines = accumulate((receipt.findings.lines for receipt in receipts), initial=1)
    return {
        receipt.piece: replace(receipt.piece, first_line=line)
        for receipt, line in zip(receipts, first_lines, strict=False)
    }


def _run_despite_deaths(
    tasks: Sequence[Task], runner: Runner, deaths: int = 0
) -> list[TaskReceipt]:
    """Runs the tasks. If a worker dies, halves them until the piece that kills it is alone."""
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
        return _run_despite_deaths([Task(pieces)], runner, deaths + 1)
    else:
        return [_blame_file(tasks[0], runner)]
    return [receipt for half in halves for receipt in _run_despite_deaths(half, runner)]


def _blame_file(task: Task, runner: Runner) -> TaskReceipt:
    """Fails the file of a task that keeps killing its worker. Raises if an empty task does too."""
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
