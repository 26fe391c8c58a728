"""What a manifest says of one of its files, and how the ledger keeps that for later readings."""

import json
from dataclasses import asdict, dataclass

from icefeed.schema.types import Scalar

# The ledger's `detected` has a key for each member of an archive. No member has this name.
_KEY = "/"


@dataclass(frozen=True)
class Column:
    """A column as a manifest declares it."""

    name: str
    type: Scalar
    is_url_encoded: bool = False


@dataclass(frozen=True)
class Declared:
    """What a manifest says of a file. Whatever it does not say is empty."""

    columns: tuple[Column, ...] = ()
    """The columns, in the order of a CSV file's cells."""
    records: int | None = None
    """The number of records. A header counts as one, as it does for Redshift."""
    md5: str | None = None
    is_optional: bool = False
    """Whether its delivery may load without it."""


def with_declared(detected: str | None, declared: Declared | None) -> str | None:
    """Adds what a manifest says to the JSON that tells how a file was read."""
    if declared is None:
        return detected
    return json.dumps(json.loads(detected or "{}") | {_KEY: asdict(declared)})


def declared_in(detected: str | None) -> Declared | None:
    """Returns what `with_declared` has added, if anything."""
    stored = json.loads(detected).get(_KEY) if detected else None
    if stored is None:
        return None
    columns = tuple(
        Column(column["name"], Scalar(**column["type"]), column["is_url_encoded"])
        for column in stored["columns"]
    )
    return Declared(columns, stored["records"], stored["md5"], stored["is_optional"])
