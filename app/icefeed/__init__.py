"""Loads files that land in a bucket or a folder into Iceberg or Delta tables, exactly once."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icefeed.api import (
        Adopted,
        ConfigError,
        Erased,
        Explanation,
        Feed,
        Feeds,
        FeedsFailed,
        FileReport,
        IcefeedError,
        Preview,
        Problem,
        Rebuilt,
        RejectKind,
        Result,
        Running,
        Status,
        UpkeepResult,
        Verification,
        draft_config,
    )

__version__ = "0.3.0.dev0"
__all__ = [
    "Adopted",
    "ConfigError",
    "Erased",
    "Explanation",
    "Feed",
    "Feeds",
    "FeedsFailed",
    "FileReport",
    "IcefeedError",
    "Preview",
    "Problem",
    "Rebuilt",
    "RejectKind",
    "Result",
    "Running",
    "Status",
    "UpkeepResult",
    "Verification",
    "draft_config",
]


def __getattr__(name: str) -> Any:
    """On first use, since workers import this package too and need none of these."""
    if name not in __all__:
        raise AttributeError(f"module 'icefeed' has no attribute {name!r}")
    from icefeed import api

    return getattr(api, name)
