"""The entry points: the `icefeed` command, and the same under spark-submit."""

import io
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

import icefeed
from icefeed.cli import (
    adopt,
    advice,
    aws,
    check,
    erase,
    explain,
    init,
    maintain,
    preview,
    rebuild,
    rejects,
    reload,
    retry,
    run,
    show,
    sql,
    status,
    undo,
    verify,
)
from icefeed.errors import IcefeedError
from icefeed.logs import log, logs_as_json, printable, redacted, set_up_logging

_COMMANDS = (
    run.run,
    check.check,
    preview.preview,
    init.init,
    show.show,
    sql.sql,
    status.status,
    rejects.rejects,
    explain.explain,
    verify.verify,
    retry.retry,
    adopt.adopt,
    reload.reload,
    undo.undo,
    rebuild.rebuild,
    erase.erase,
    maintain.maintain,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in _COMMANDS:
    app.command()(_command)
app.add_typer(aws.app, name="aws")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"icefeed {icefeed.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Loads files that land in a bucket or a folder into Iceberg or Delta tables, exactly once."""


@advice.completing_in_log()
def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command line. An IcefeedError ends it with its message and exit status."""
    set_up_logging()
    sys.excepthook = _report_bug
    # Rows may hold any character, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(args=arguments, prog_name="icefeed")
    except IcefeedError as error:
        log.debug("The full trace:", exc_info=True)
        if logs_as_json():
            log.error("%s", error)
        else:
            # Only our own indented list may span lines; a file's name may not.
            lines = redacted(advice.pasteable(str(error))).split("\n  ")
            print(*map(printable, lines), sep="\n  ", file=sys.stderr)
        sys.exit(error.exit_status)


def _report_bug(_kind: object, error: BaseException, _trace: object) -> None:
    """Prints an unexpected error. Python's own report would print whatever a file put in it."""
    if logs_as_json():
        log.critical("An unexpected error.", exc_info=error)
    else:
        lines = redacted("".join(traceback.format_exception(error))).rstrip("\n").split("\n")
        print(*map(printable, lines), sep="\n  ", file=sys.stderr)


def submitted(arguments: list[str]) -> None:
    """Runs a command line under spark-submit, where the command may be left out for `run`."""
    known = {command.__name__ for command in _COMMANDS} | {"aws", "--help", "--version"}
    main(arguments if arguments and arguments[0] in known else ["run", *arguments])
