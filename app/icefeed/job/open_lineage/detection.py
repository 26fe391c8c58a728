"""Tells whether runs are to be reported, without importing OpenLineage's client."""

import os
from typing import TYPE_CHECKING

from icefeed.config.settings import Settings
from icefeed.extras import install_advice
from icefeed.feed.report import Result
from icefeed.logs import log

if TYPE_CHECKING:
    from icefeed.job.open_lineage.run import ReportedRun

_VARIABLES = ("OPENLINEAGE_URL", "OPENLINEAGE_CONFIG", "OPENLINEAGE__TRANSPORT")
_FILES = ("openlineage.yml", "~/.openlineage/openlineage.yml")


def start_reported_run(settings: Settings, result: Result, once: bool) -> "ReportedRun | None":
    """Reports that a run starts, and returns it. Returns None if runs are not reported."""
    if not _has_settings():
        return None
    if advice := install_advice("openlineage"):
        log.warning("OpenLineage has settings here, but reporting to it %s.", advice)
        return None
    from icefeed.job.open_lineage.run import ReportedRun

    return ReportedRun(settings, result, once)


def _has_settings() -> bool:
    """Whether any of the places in which the client looks for a transport is filled."""
    if os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true":
        return False
    if any(value and name.startswith(_VARIABLES) for name, value in os.environ.items()):
        return True
    return any(os.path.isfile(os.path.expanduser(path)) for path in _FILES)
