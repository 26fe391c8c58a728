"""Where the streaming query keeps its checkpoint. Losing it loses nothing: the ledger decides."""

import hashlib
import tempfile
from pathlib import Path
from urllib.parse import quote

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.job.catalog_choice import checkpoint_root
from icefeed.job.session import Session
from icefeed.storage.files import for_hadoop
from icefeed.tables.hadoop import HadoopFolder
from icefeed.tables.marker import written_by_newer

_STAMP_PREFIX = "icefeed-format-"
_STAMP = f"{_STAMP_PREFIX}1"


def checkpoint_location(settings: Settings, session: Session) -> str:
    location = settings.checkpoint_location
    if location is None:
        root = checkpoint_root(settings, session.conf)
        warehouse = session.choice.warehouse
        local_root = warehouse / "_checkpoints" if warehouse else Path(tempfile.gettempdir())
        destination = settings.destination
        # Jobs with one name may feed different tables.
        table = f"{session.choice.name}.{destination.namespace}.{destination.table}"
        digest = hashlib.sha256(f"{settings.job}\n{table}".encode()).hexdigest()[:8]
        name = f"icefeed-{quote(settings.job, safe='').replace('%', '_')[:80]}-{digest}"
        location = f"{(root or str(local_root)).rstrip('/')}/{name}"
    return for_hadoop(location)


def claim_checkpoint(location: str, session: Session) -> None:
    """Never write into another query's checkpoint: it is that job's only record."""
    folder = HadoopFolder(session.spark, location)
    names = folder.names()
    if _STAMP in names:
        return
    if any(name.startswith(_STAMP_PREFIX) for name in names):
        raise written_by_newer(f"The checkpoint {location}")
    if "offsets" in names:
        raise IcefeedError(
            f"{location} is the checkpoint of another streaming job. Set checkpoint_location to a "
            "folder of icefeed's own."
        )
    folder.touch(_STAMP)
