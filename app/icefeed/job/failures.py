"""Describes a feed's failure for other systems, which must not be told any value of a file."""

from icefeed.errors import (
    AccessDenied,
    ConfigError,
    IcefeedError,
    JvmEnded,
    NoBucket,
    TransientError,
)
from icefeed.feed.schema.sampling import NothingToInfer

_CAUSES = {
    AccessDenied: "access was denied",
    NoBucket: "a bucket does not exist",
    JvmEnded: "Spark has ended",
    NothingToInfer: "none of its files can be read, so it has no table yet",
    ConfigError: "its config does not fit its source, its tables or this machine",
    IcefeedError: "it cannot go on loading",
}


def cause_without_values(failure: BaseException) -> str:
    """Returns what kind of failure this is. Its own text is not used, as it may quote a row."""
    for error in (failure, failure.__cause__):
        if isinstance(error, TransientError):
            return f"calls keep failing ({error.kind})"
    for kind, cause in _CAUSES.items():
        if isinstance(failure, kind):
            return cause
    return f"an unexpected {type(failure).__name__}"
