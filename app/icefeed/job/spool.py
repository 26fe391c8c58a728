"""An offer as lines of text, on its way from the driver through the streaming source and back."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

from icefeed.discovery.offer import Offer
from icefeed.job.spool_source import SPOOL_SUFFIX
from icefeed.storage.files import SourceFile


def write_spool(offer: Offer, folder: Path) -> Path:
    entries = [(file, None) for file in offer.files] + list(offer.skipped.items())
    lines = [json.dumps([0, offer.newest_micros, offer.id])]
    lines += [json.dumps([n, why, *astuple(file)]) for n, (file, why) in enumerate(entries, 1)]
    draft = folder / uuid.uuid4().hex
    draft.write_text("\n".join(lines))
    return draft.rename(draft.with_suffix(SPOOL_SUFFIX))


def read_spool(lines: Iterable[str]) -> Offer:
    """The lines are numbered, because Spark need not keep their order."""
    (_, newest_micros, offer_id), *entries = sorted(
        map(json.loads, lines), key=lambda entry: entry[0]
    )
    files = [(SourceFile(*fields), why) for _, why, *fields in entries]
    return Offer(
        [file for file, why in files if why is None],
        {file: why for file, why in files if why is not None},
        newest_micros,
        offer_id,
    )
