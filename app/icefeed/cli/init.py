"""`icefeed init`"""

from typing import Annotated

import typer

from icefeed.api import draft_config


def init(
    path: Annotated[str, typer.Argument(help="A folder, S3 prefix, glob or file to sample.")],
    pgp_key_file: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The private key for encrypted files. A passphrase goes in $PGP_PASSPHRASE.",
        ),
    ] = None,
) -> None:
    """Sample the files at PATH and print a config for them, or for a folder of tables."""
    print(draft_config(path, pgp_key_file))
