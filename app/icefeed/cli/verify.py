"""`icefeed verify`"""

from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import AsJson, Overrides, SomeFiles, conf_and_globs, read_settings, time_of
from icefeed.cli.status import print_outcomes
from icefeed.cli.writing import GIVES_UP_SECONDS
from icefeed.logs import counted
from icefeed.retry import Patience

if TYPE_CHECKING:
    from icefeed.inquiry.verify import Finding, Verification

_MOST_SHOWN = 50


def verify(
    words: SomeFiles = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only files modified since: 2h, or a time.")
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="T", help="Only files modified before; spares those on their way."),
    ] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Compare source, ledger and table. Exits with 1 if they differ."""
    conf, globs = conf_and_globs(words or [])
    span = time_of("--since", since), time_of("--until", until)
    settings = read_settings(conf, overrides)

    from icefeed.cli.output import print_json
    from icefeed.inquiry.survey import Scope, surveying
    from icefeed.inquiry.verify import Verifier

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
    _print_findings("set aside", found.set_aside)
    _print_findings("difference", found.differences)
    print(
        f"\n{counted(len(found.differences), 'difference')}."
        if found.differences
        else "\nNo differences."
    )


def _print_findings(title: str, findings: list["Finding"]) -> None:
    from icefeed.cli.output import print_table

    if findings:
        print()
        rows = ([f.kind, f.path or "", f.detail] for f in findings[:_MOST_SHOWN])
        print_table([title, "file", "detail"], rows)
    if len(findings) > _MOST_SHOWN:
        print(f"And {len(findings) - _MOST_SHOWN:,} more, which --json lists.")
