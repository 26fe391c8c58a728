"""`icefeed verify`"""

from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import AsJson, Overrides, SomeFiles, conf_and_globs, read_settings, time_of
from icefeed.cli.status import print_findings, print_outcomes
from icefeed.cli.writing import GIVES_UP_SECONDS, JobStopped, writing_session
from icefeed.errors import ConfigError
from icefeed.logs import counted, log
from icefeed.retry import Patience

if TYPE_CHECKING:
    from icefeed.inquiry.verify import Verification


def verify(
    words: SomeFiles = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only files modified since: 2h, or a time.")
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="T", help="Only files modified before; spares those on their way."),
    ] = None,
    accept: Annotated[
        bool,
        typer.Option(
            "--accept",
            help="First record that the table's number of rows is right, as after your own DELETE.",
        ),
    ] = False,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Compare source, ledger and table. Exits with 1 if they differ."""
    conf, globs = conf_and_globs(words or [])
    span = time_of("--since", since), time_of("--until", until)
    settings = read_settings(conf, overrides)

    from icefeed.cli.output import print_json
    from icefeed.inquiry.survey import Scope, surveying
    from icefeed.inquiry.verify import Verifier

    if accept:
        from icefeed.job.amending import Amender

        if globs or any(span):
            raise ConfigError("--accept is about the whole table. Name no files or times.")
        with writing_session(settings, job_stopped) as session:
            rows = Amender(settings, session, Patience(GIVES_UP_SECONDS)).accept_rows()
        log.info(
            "Accepted that the table has %s %s than the ledger says.",
            counted(abs(rows), "row"),
            "more" if rows > 0 else "fewer",
        )
    with surveying(settings, Patience(GIVES_UP_SECONDS)) as survey:
        found = survey.patience.retry(lambda: Verifier(survey, Scope(globs, *span)).verify())
    (print_json if as_json else _print)(found)
    if found.differences:
        raise typer.Exit(1)


def _print(found: "Verification") -> None:
    from icefeed.cli.output import print_facts

    facts = [("checked", what) for what in found.checked]
    facts += [("not checked", what) for what in found.not_checked]
    if found.unverified_files:
        facts.append(
            ("unverified", f"{counted(found.unverified_files, 'file')} that an earlier job read")
        )
    print_facts(facts)
    print_outcomes(found.outcomes)
    print_findings("set aside", found.set_aside)
    print_findings("difference", found.differences)
    print(
        f"\n{counted(len(found.differences), 'difference')}."
        if found.differences
        else "\nNo differences."
    )
