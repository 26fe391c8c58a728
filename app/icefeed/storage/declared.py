"""What a manifest says of one of its files, and how the ledger keeps that for later readings."""

import json
from dataclasses import asdict, dataclass

from icefeed.schema.types import Scalar

# The ledger's `detected` has a key for each member of an archive. No member has this name.
_KEY = "/"


@dataclass(frozen=True)
class Column:
    name: str
    type: Scalar
    is_url_encoded: bool = False


@dataclass(frozen=True)
class Declared:
    """What a manifest says of a file. Whatever it does not say is empty."""

    columns: tuple[Column, ...] = ()
    """In the order of a CSV file's cells."""
    records: int | None = None
    """A header counts as one, as Redshift has it."""
    md5: str | None = None
    is_optional: bool = False
    """Its delivery may load without it."""


def with_declared(detected: str | None, declared: Declared | None) -> str | None:
    """Adds what a manifest says to the JSON that tells how a file was read."""
    if declared is None:
        return detected
    return json.dumps(json.loads(detected or "{}") | {_KEY: asdict(declared)})


def declared_in(detected: str | None) -> Declared | None:
    """Returns what `with_declared` has added, if anything."""
    kept = json.loads(detected).get(_KEY) if detected else None
    if kept is None:
        return None
    columns = tuple(
        Column(one["name"], Scalar(**one["type"]), one["is_url_encoded"]) for one in kept["columns"]
    )
    return Declared(columns, kept["records"], kept["md5"], kept["is_optional"])
