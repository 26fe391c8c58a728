"""`icefeed check`"""

from collections.abc import Callable
from typing import Annotated

import typer

from icefeed.cli.options import Conf, Overrides, read_settings, spark_conf
from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.logs import printable


def check(
    conf: Conf = None,
    connect: Annotated[
        bool, typer.Option("--connect", help="Also try the source and the catalog.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Report every mistake in the config."""
    settings = read_settings(conf, overrides)
    print(printable(f"config: no mistakes (job {settings.job})"))
    if not connect:
        return
    probes: dict[str, Callable[[Settings], str]] = {"source": _source, "catalog": _catalog}
    failures = []
    for name, probe in probes.items():
        try:
            print(printable(f"{name}: {probe(settings)}"), flush=True)
        except IcefeedError as error:
            failures.append(f"\n  {name}: {error}")
    if failures:
        raise IcefeedError("The job could not run:" + "".join(failures))


def _source(settings: Settings) -> str:
    from icefeed.job.source import Source

    source = Source(settings, spark_conf(settings))
    file = next((f for f in source.selection.files(source.store) if f.size), None)
    if file is None:
        return f"{source.selection.source} can be listed, and has no file to load yet"
    with source.store.open(file) as stream:
        stream.read(1)
    return f"{source.selection.source} can be listed and read"


def _catalog(settings: Settings) -> str:
    from icefeed.job.inspection import inspect_destination

    return inspect_destination(settings).summary
