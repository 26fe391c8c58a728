"""An offer as lines of text, on its way from the driver through the streaming source and back."""

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

from icefeed.discovery.offer import Offer
from icefeed.job.spool_source import SPOOL_SUFFIX
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.staging.rejects import BadMessage
from icefeed.storage.files import SourceFile


def write_spool(offer: Offer, folder: Path) -> Path:
    lines = (json.dumps([number, *entry]) for number, entry in enumerate(_entries(offer)))
    draft = folder / uuid.uuid4().hex
    draft.write_text("\n".join(lines))
    return draft.rename(draft.with_suffix(SPOOL_SUFFIX))


def read_spool(lines: Iterable[str]) -> Offer:
    """The lines are numbered, because Spark need not keep their order."""
    first, *entries = (entry[1:] for entry in sorted(map(json.loads, lines), key=lambda e: e[0]))
    offer = Offer(id=first[0], newest_micros=first[1], job_state=first[2])
    for entry in entries:
        match entry:
            case ["file", file]:
                offer.files.append(SourceFile(*file))
            case ["skipped", file, why]:
                offer.skipped[SourceFile(*file)] = why
            case ["failure", file, outcome, why, error]:
                offer.failures.append(FileResult(SourceFile(*file), Outcome(outcome), why, error))
            case [_, message]:
                offer.bad_messages.append(BadMessage(*message))
    return offer


def _entries(offer: Offer) -> Iterator[list[Any]]:
    yield [offer.id, offer.newest_micros, offer.job_state]
    yield from (["file", astuple(file)] for file in offer.files)
    yield from (["skipped", astuple(file), why] for file, why in offer.skipped.items())
    yield from (["failure", astuple(r.file), r.outcome, r.reason, r.error] for r in offer.failures)
    yield from (["message", astuple(message)] for message in offer.bad_messages)
