"""What every command that takes a config shares."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.config import values
from icefeed.errors import ConfigError

SET_ASIDE = 3
_MOUNTED_CONFIG = Path("/etc/configs/application.conf")

Conf = Annotated[
    Path | None,
    typer.Argument(
        metavar="CONF",
        help=f"A HOCON file. Defaults to $ICEFEED_CONFIG, then {_MOUNTED_CONFIG}.",
        show_default=False,
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
JobStopped = Annotated[
    bool,
    typer.Option(
        "--job-stopped",
        help="For Delta on S3, which allows one writer: wait for a killed job's lease to lapse.",
    ),
]
GLOB_HELP = "A file's name, a path below the source, or a URL; each may be a glob."
_CONF_SUFFIXES = (".conf", ".hocon")
SomeFiles = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONF] [GLOB]...", help=GLOB_HELP, show_default=False),
]


def conf_and_globs(words: list[str], is_required: bool = False) -> tuple[Path | None, list[str]]:
    """Where a config is mounted, a single word may as well be a glob."""
    if "" in words:
        raise ConfigError("An argument is empty. Check the variables in the command.")
    has_default = bool(os.environ.get("ICEFEED_CONFIG")) or _MOUNTED_CONFIG.exists()
    is_alone = len(words) == 1 and not words[0].endswith(_CONF_SUFFIXES)
    if is_alone and (is_required or (has_default and not os.path.isfile(words[0]))):
        return None, words
    return (Path(words[0]) if words else None), words[1:]


def time_of(flag: str, text: str | None) -> datetime | None:
    """A duration counts back from now."""
    if text is None:
        return None
    try:
        return datetime.now(UTC) - timedelta(seconds=values.seconds(text))
    except (ValueError, OverflowError):
        try:
            return values.moment(text)
        except ValueError as error:
            raise ConfigError(f"{flag}: {error} Or give a duration: 2h, 7d.") from error


def read_feed(conf: Path | None, overrides: list[str] | None, needs_source: bool = True) -> Feed:
    if conf is None:
        conf = Path(os.environ.get("ICEFEED_CONFIG") or _MOUNTED_CONFIG)
        if conf == _MOUNTED_CONFIG and not conf.exists():
            raise ConfigError(
                f"No config was named, and there is none at {conf}. Give its path, or set "
                "ICEFEED_CONFIG."
            )
    return Feed(conf, overrides or (), needs_source=needs_source)
