"""`icefeed aws setup`, `teardown` and `policy`"""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import Conf, Overrides, read_settings, spark_conf
from icefeed.config import values
from icefeed.config.queue_url import QueueUrl
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import log, printable

if TYPE_CHECKING:
    from icefeed.discovery.selection import Selection
    from icefeed.provisioning.cloud import Cloud
    from icefeed.provisioning.target import Step

app = typer.Typer(help="Set up a queue of S3 notifications.", no_args_is_help=True)

Folder = Annotated[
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
    path: Folder = None,
    topic: Topic = None,
    dry_run: DryRun = False,
    overrides: Overrides = None,
) -> None:
    """Create the queue and the bucket's rule, and print the lines to add to the config."""
    settings = read_settings(conf, overrides, needs_source=False)

    from icefeed.provisioning.setup import NEW_TOPIC, Setup
    from icefeed.provisioning.target import bucket_and_prefix, no_folder, queue_arn

    if topic not in (None, NEW_TOPIC):
        try:
            values.arn("sns", "eu-central-1:123456789012:uploads")(topic)
        except ValueError as error:
            raise ConfigError(f"--topic: {error} Or write new.") from error
    folders = _folders(settings, path)
    if len(folders) != 1:
        raise no_folder()
    cloud = _cloud(settings, folders)
    queue = queue_arn(settings, folders[0], cloud)
    steps = Setup(cloud, *bucket_and_prefix(folders[0]), queue, topic).steps()
    _carry_out(steps, dry_run, "All is in place already.")
    if not dry_run and (found := cloud.find_queue(queue)):
        if steps:
            log.info("S3 may take five minutes to apply a rule. Add this to the config:")
        print(*_config_lines(settings, folders[0], QueueUrl(found.url), queue), sep="\n")


@app.command()
def teardown(
    conf: Conf = None,
    path: Folder = None,
    _topic: AnyTopic = None,
    dry_run: DryRun = False,
    overrides: Overrides = None,
) -> None:
    """Remove what setup made for this job, and nothing else."""
    settings = read_settings(conf, overrides, needs_source=False)

    from icefeed.provisioning.target import bucket_and_prefix, queue_arn
    from icefeed.provisioning.teardown import teardown_steps

    folders = _folders(settings, path)
    cloud = _cloud(settings, folders)
    queue = queue_arn(settings, folders[0] if folders else None, cloud)
    steps = teardown_steps(cloud, queue, [bucket_and_prefix(folder)[0] for folder in folders])
    _carry_out(steps, dry_run, f"Nothing that setup made for {queue} is left.")


@app.command()
def policy(
    conf: Conf = None,
    path: Folder = None,
    _topic: AnyTopic = None,
    _dry_run: Annotated[bool, typer.Option("--dry-run", hidden=True)] = False,
    overrides: Overrides = None,
) -> None:
    """Print the least IAM policy with which the job can run."""
    settings = read_settings(conf, overrides, needs_source=False)

    from icefeed.job.access import queue_access
    from icefeed.provisioning.iam import policies
    from icefeed.provisioning.target import no_folder

    folders = _folders(settings, path)
    if settings.source.queue and not folders:
        raise no_folder()
    by_role = policies(settings, folders, queue_access(settings, spark_conf(settings), "").region)
    if not by_role:
        raise ConfigError("The config names nothing on AWS, so the job needs no policy.")
    (role, document), *others = by_role.items()
    print(json.dumps(document, indent=2))
    log.info("That is for %s. The catalog's own needs come on top.", _holder(role))
    for role, document in others:
        log.info("And for %s: %s", _holder(role), json.dumps(document))


def _holder(role: str | None) -> str:
    return f"the role {role}" if role else "the job's own identity"


def _folders(settings: Settings, path: str | None) -> list["Selection"]:
    from icefeed.discovery.inclusion import Inclusion
    from icefeed.discovery.selection import Selection
    from icefeed.storage.files import is_s3

    file, queue = settings.source.file, settings.source.queue
    if path is not None:
        try:
            return [Selection(values.s3_path(path), ())]
        except ValueError as error:
            raise ConfigError(f"--path: {error}") from error
    if queue:
        return Inclusion(file, queue).folders
    return [Selection(file.path, ())] if file.path and is_s3(file.path) else []


def _cloud(settings: Settings, folders: Sequence["Selection"]) -> "Cloud":
    from icefeed.job.access import bucket_access, queue_access
    from icefeed.provisioning.cloud import Cloud
    from icefeed.provisioning.target import bucket_and_prefix

    where = (settings, spark_conf(settings), bucket_and_prefix(folders[0])[0] if folders else "")
    return Cloud(bucket_access(*where), queue_access(*where))


def _carry_out(steps: Sequence["Step"], dry_run: bool, if_none: str) -> None:
    if not steps:
        log.info("%s", if_none)
    for step in steps:
        if dry_run:
            print(printable(f"Would {step.description}."))
        else:
            step.make()
            log.info("Done: %s.", step.description)


def _config_lines(
    settings: Settings, folder: "Selection", url: QueueUrl, arn: str
) -> Iterator[str]:
    queue, header = settings.source.queue, settings.source.file.header
    include = list(queue.include if queue else ())
    if not any(pattern.rstrip("/") == folder.path.rstrip("/") for pattern in include):
        include.append(folder.path)
    yield "source.queue {"
    yield f"  URL = {json.dumps(url.text)}"
    if url.region is None:
        yield f"  region = {arn.split(':')[3]}"
    if header is not None:  # With a queue, source.file.header no longer counts.
        yield f"  header = {json.dumps(header)}"
    yield f"  include = {json.dumps(include)}"
    if not (queue and queue.backfill):
        yield "  # Loads the files that are there already, and any whose notification is lost."
        yield f"  backfill.path = {json.dumps(folder.path)}"
    yield "}"
