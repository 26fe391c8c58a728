"""Which files a feed has no more need of."""

import time
from collections.abc import Sequence

from icefeed.commands.survey import Survey
from icefeed.feed.source import Source
from icefeed.ledger.entries import READ, Entry
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING, REPEATS, SUPERSEDED
from icefeed.staging.receipts import Outcome
from icefeed.storage.files import SourceFile


def landed(
    source: Source, ledger: Ledger, files: Sequence[SourceFile]
) -> tuple[dict[tuple[str, str], Entry], set[SourceFile]]:
    """What was last recorded of each version, and the files that a delivery still needs."""
    if not files:
        return {}, set()
    last = {e.file.identity: e for e in ledger.entries().as_recorded(file.url for file in files)}
    layout = source.selection.layout
    parts = {
        part.url
        for one in (layout.held_against(source.store, ledger).deliveries if layout else ())
        if not (one.is_settled and one.last and one.last.result.outcome != Outcome.FAILED)
        for part in one.parts
    }
    return last, {file for file in files if file.url in parts}


def needed_by(survey: Survey, files: Sequence[SourceFile]) -> set[SourceFile]:
    """Of another feed's files. If this one clears files too, they wait for its time as well."""
    if survey.records is None or survey.rollbacks:
        return set(files)
    last, waiting = landed(survey.source, survey.records.ledger, files)
    own = survey.settings.source.after_load
    due_micros = (time.time() - own.after_seconds * (own.action != "keep")) * 1e6
    passed_over = {
        part.identity
        for one in (survey.deliveries.deliveries if survey.deliveries else ())
        if one.is_settled and one.last and one.last.result.reason in (EXISTING, SUPERSEDED)
        for part in one.parts
    }

    def is_done(file: SourceFile) -> bool:
        if (entry := last.get(file.identity)) is None or file.identity in passed_over:
            return file.identity in passed_over
        result = entry.result
        is_whole = result.outcome in (*READ, Outcome.ADOPTED) and not result.rows_rejected
        return (
            is_whole or result.reason in (EXISTING, *REPEATS)
        ) and entry.recorded_micros <= due_micros

    return {file for file in files if file in waiting or not is_done(file)}
