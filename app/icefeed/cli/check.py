"""`icefeed check`"""

from typing import Annotated

import typer

from icefeed.cli.options import Conf, Overrides, read_settings, spark_conf
from icefeed.errors import IcefeedError
from icefeed.logs import printable, redacted


def check(
    conf: Conf = None,
    connect: Annotated[
        bool, typer.Option("--connect", help="Also try the source, the queue and the catalog.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Report every mistake in the config."""
    settings = read_settings(conf, overrides)
    print(printable(f"config: no mistakes (job {settings.job})"))
    if not connect:
        return

    from icefeed.job.probes import probes

    failures: dict[str, str] = {}
    for name, probe in probes(settings, spark_conf(settings)).items():
        if name == "rule" and "queue" in failures:
            continue
        try:
            print(printable(redacted(f"{name}: {probe()}")), flush=True)
        except IcefeedError as error:
            failures[name] = f"\n  {name}: {error}"
    if failures:
        raise IcefeedError("The job could not run:" + "".join(failures.values()))
