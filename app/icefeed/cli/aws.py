"""`icefeed aws setup`, `teardown` and `policy`"""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from icefeed.cli.options import Conf, FeedNames, Overrides, read_feeds
from icefeed.logs import log, printable

app = typer.Typer(help="Set up a queue of S3 notifications.", no_args_is_help=True)

FolderUrl = Annotated[
    str | None,
    typer.Option("--path", metavar="URL", help="The folder on S3. Defaults to the config's."),
]
Topic = Annotated[
    str | None,
    typer.Option(metavar="ARN|new", help="Go through an SNS topic, which several jobs can share."),
]
# The three commands take the same flags, so one can be swapped for another in a script.
AnyTopic = Annotated[str | None, typer.Option("--topic", hidden=True)]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change; change nothing.")]


@app.command()
def setup(
    conf: Conf = None,
    path: FolderUrl = None,
    topic: Topic = None,
    dry_run: DryRun = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Create the queue and the bucket's rule, and print the lines to add to the config."""
    for aws in read_feeds(conf, overrides, names, needs_source=False).aws(path).queues():
        steps = aws.setup_steps(topic)
        _carry_out(steps, dry_run, if_none="All is in place already.")
        if not dry_run and (lines := aws.config_lines()):
            if steps:
                log.info("S3 may take five minutes to apply a rule. Add this to the config:")
            print(*lines, sep="\n")


@app.command()
def teardown(
    conf: Conf = None,
    path: FolderUrl = None,
    _topic: AnyTopic = None,
    dry_run: DryRun = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Remove what setup made for this job, and nothing else."""
    for aws in read_feeds(conf, overrides, names, needs_source=False).aws(path).queues():
        steps = aws.teardown_steps()
        _carry_out(steps, dry_run, if_none=f"Nothing that setup made for {aws.queue} is left.")


@app.command()
def policy(
    conf: Conf = None,
    path: FolderUrl = None,
    _topic: AnyTopic = None,
    _dry_run: Annotated[bool, typer.Option("--dry-run", hidden=True)] = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Print the least IAM policy with which the job can run."""
    by_role = read_feeds(conf, overrides, names, needs_source=False).aws(path).policies()
    (role, document), *others = by_role.items()
    print(json.dumps(document, indent=2))
    log.info("That is for %s. The catalog's own needs come on top.", _describe_role(role))
    for role, document in others:
        log.info("And for %s: %s", _describe_role(role), json.dumps(document))


def _describe_role(role: str | None) -> str:
    return f"the role {role}" if role else "the job's own identity"


def _carry_out(steps: Sequence[Any], dry_run: bool, if_none: str) -> None:
    """Makes each step, or only prints it. `if_none` is logged if there is no step."""
    if not steps:
        log.info("%s", if_none)
    for step in steps:
        if dry_run:
            print(printable(f"Would {step.description}."))
        else:
            step.make()
            log.info("Done: %s.", step.description)
