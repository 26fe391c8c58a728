"""What every command that takes a config shares."""

import os
from pathlib import Path
from typing import Annotated

import typer

from icefeed.config.load import load_settings
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.job.submit import is_submitted, submitted_conf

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
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a row.")]


def read_settings(
    conf: Path | None, overrides: list[str] | None, needs_source: bool = True
) -> Settings:
    if conf is None:
        conf = Path(os.environ.get("ICEFEED_CONFIG") or _MOUNTED_CONFIG)
        if conf == _MOUNTED_CONFIG and not conf.exists():
            raise ConfigError(
                f"No config was named, and there is none at {conf}. Give its path, or set "
                "ICEFEED_CONFIG."
            )
    submitted = submitted_conf() if is_submitted() else None
    return load_settings(conf, overrides or (), submitted, needs_source)


def spark_conf(settings: Settings) -> dict[str, str]:
    """Spark's settings as far as they are known without starting it."""
    return settings.spark | (submitted_conf() if is_submitted() else {})
