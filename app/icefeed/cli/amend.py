"""`icefeed reload` and `icefeed undo`"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import GLOB_HELP, SET_ASIDE, Overrides, conf_and_globs, read_settings
from icefeed.cli.writing import GIVES_UP_SECONDS, JobStopped, writing_session
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import counted, printable
from icefeed.retry import Patience

if TYPE_CHECKING:
    from icefeed.job.amending import Amender

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONF] GLOB...", help=GLOB_HELP, show_default=False),
]


def reload(
    words: Words = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Load again what a rollback removed.")
    ] = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Replace the rows of loaded files by their present content."""
    settings, globs = _read("reload", words or [], rolled_back, overrides)
    with _amender(settings, job_stopped) as amender:
        totals = (amender.reload_rolled_back() if rolled_back else amender.reload(globs)).totals
    files = counted(totals.files - totals.files_set_aside, "file")
    print(f"Reloaded {files}: {counted(totals.rows, 'row')}, {counted(totals.rejects, 'reject')}.")
    if totals.files_set_aside:
        print(f"{counted(totals.files_set_aside, 'file')} could not be read; the log says why.")
    if totals.set_aside:
        raise typer.Exit(SET_ASIDE)


def undo(
    words: Words = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Accept a rollback: what it removed stays out.")
    ] = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Remove the rows of loaded files, which then stay out."""
    settings, globs = _read("undo", words or [], rolled_back, overrides)
    with _amender(settings, job_stopped) as amender:
        done = amender.undo_rolled_back() if rolled_back else amender.undo(globs)
    print(f"Undid {counted(len(done.undone), 'file')}.")
    for url in done.undone:
        print(printable(url))


def _read(
    command: str, words: list[str], rolled_back: bool, overrides: list[str] | None
) -> tuple[Settings, list[str]]:
    conf, globs = conf_and_globs(words, is_required=not rolled_back)
    if bool(globs) == rolled_back:
        raise ConfigError(
            f'Give either files or --rolled-back: icefeed {command} CONF "2026-01-05/*.csv".'
        )
    settings = read_settings(conf, overrides)
    destination = settings.destination
    if globs and destination.mode != "append":
        raise ConfigError(
            f"{command} cannot take rows back from an {destination.mode}, which has changed "
            "earlier ones. Send a correcting file, or roll the table back and use --rolled-back."
        )
    if globs and not destination.lineage:
        raise ConfigError(
            f"{command} must know each row's file. Set destination.lineage to true; it then works "
            "on the files that load from there on."
        )
    return settings, globs


@contextmanager
def _amender(settings: Settings, job_stopped: bool) -> Iterator["Amender"]:
    from icefeed.job.amending import Amender

    with writing_session(settings, job_stopped) as session:
        yield Amender(settings, session, Patience(GIVES_UP_SECONDS))
