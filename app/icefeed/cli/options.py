"""The arguments that commands share, the reading of their config, and the loop over its feeds."""

import os
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Feed, Feeds
from icefeed.cli import advice
from icefeed.cli.output import json_labelled
from icefeed.config import values
from icefeed.errors import ConfigError, IcefeedError
from icefeed.logs import log, printable

EXIT_SET_ASIDE = 3
"""The exit status of a command that worked, but set rows or files aside."""
_MOUNTED_CONFIG = Path("/etc/configs/application.conf")
_CONF_SUFFIXES = (".conf", ".hocon")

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
FeedNames = Annotated[
    list[str] | None,
    typer.Option(
        "--feed",
        metavar="NAME",
        help="A feed, its table, its key under `feeds`, or a glob. Repeatable.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]
JobStopped = Annotated[
    bool,
    typer.Option(
        "--job-stopped",
        help="For Delta on S3, which allows one writer: wait for a killed job's lease to lapse.",
    ),
]
_GLOB_HELP = "A file's name, a path below the source, or a URL; each may be a glob."
ConfAndOptionalGlobs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONF] [GLOB]...", help=_GLOB_HELP, show_default=False),
]
ConfAndGlobs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONF] GLOB...", help=_GLOB_HELP, show_default=False),
]


def split_conf_and_globs(
    words: list[str], needs_glob: bool = False
) -> tuple[Path | None, list[str]]:
    """Splits the arguments into the config's path, or None for the default one, and the globs.

    The first word is the config, but a single word that is not named like one may be a glob: if
    the command needs a glob, or if there is a default config and the word is not a file.
    """
    if "" in words:
        raise ConfigError("An argument is empty. Check the variables in the command.")
    if not words:
        return None, []
    has_default = bool(os.environ.get("ICEFEED_CONFIG")) or _MOUNTED_CONFIG.exists()
    may_be_glob = len(words) == 1 and not words[0].endswith(_CONF_SUFFIXES)
    if may_be_glob and (needs_glob or (has_default and not os.path.isfile(words[0]))):
        return None, words
    return Path(words[0]), words[1:]


def parse_time(flag: str, text: str | None) -> datetime | None:
    """Parses the value of a flag: a time, or a duration that counts back from now."""
    if text is None:
        return None
    try:
        return datetime.now(UTC) - timedelta(seconds=values.seconds(text))
    except (ValueError, OverflowError):
        try:
            return values.moment(text)
        except ValueError as error:
            raise ConfigError.at(flag, f"{error} Or give a duration: 2h, 7d.") from error


def read_feeds(
    conf: Path | None,
    overrides: list[str] | None,
    names: list[str] | None,
    needs_source: bool = True,
) -> Feeds:
    """Reads the config, or the default one, and returns the feeds that `--feed` selects."""
    advice.remember_config(conf)
    if conf is None:
        conf = Path(os.environ.get("ICEFEED_CONFIG") or _MOUNTED_CONFIG)
        if conf == _MOUNTED_CONFIG and not conf.exists():
            raise ConfigError(
                f"No config was named, and there is none at {conf}. Give its path, or set "
                "ICEFEED_CONFIG."
            )
    return Feeds(conf, overrides or (), needs_source=needs_source).select(*names or ())


def read_feeds_to_change(
    conf: Path | None, overrides: list[str] | None, names: list[str] | None
) -> Feeds:
    """Like `read_feeds`, for a command that writes, which must not take all feeds by oversight."""
    feeds = read_feeds(conf, overrides, names)
    if not names and len(feeds) > 1:
        raise ConfigError(
            f"The config has {len(feeds):,} feeds. Name one with --feed, such as "
            f"{next(iter(feeds))}; or all with --feed '*'."
        )
    return feeds


def run_for_each_feed(
    feeds: Feeds, command: Callable[[Feed], int | None], as_json: bool = False
) -> None:
    """Runs the command for each feed, and exits. One feed's failure stops no other.

    The exit status is the gravest of those that `command` returns: the lowest other than 0.
    """
    statuses = {0}
    if not (feeds or feeds.refused):
        log.warning("There is no feed yet, as no folder matches for_each_folder.")
    for name, why in feeds.refused.items():
        log.error("%s: %s", name, why)
        statuses.add(1)
    with closing(feeds.each()) as selected:
        for feed in selected:
            if not (feeds.is_single or as_json):
                print(printable(f"== {feed.name}"), flush=True)
            try:
                with json_labelled(None if feeds.is_single else feed.name):
                    statuses.add(command(feed) or 0)
            except IcefeedError as error:
                if feeds.is_single:
                    raise
                log.error("%s", str(error).replace("\n  ", " "))
                statuses.add(error.exit_status)
    raise typer.Exit(min(statuses - {0}, default=0))
