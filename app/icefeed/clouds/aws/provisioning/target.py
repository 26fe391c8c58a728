"""What setup and teardown share: a step of their plans, and the names of what they act on."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.rules import digest
from icefeed.config.settings import QueueSettings, Settings
from icefeed.discovery.paths.folder import Folder
from icefeed.errors import ConfigError
from icefeed.storage.files import bucket_and_key

_LONGEST_STEM = 50


@dataclass(frozen=True)
class Step:
    """A planned change. All are planned before the first is made, so a refusal changes nothing."""

    description: str
    make: Callable[[], None]


def bucket_and_prefix(folder: Folder) -> tuple[str, str]:
    return bucket_and_key(folder.prefix)


def queue_arn(settings: Settings, folder: Folder | None, cloud: Cloud) -> str:
    """Returns the ARN of the queue in the config's URL.

    Without a URL it makes up a name, which the same job and folder will always give.
    """
    queue = settings.source.queue or QueueSettings()
    url = queue.url if queue.url and not queue.url.is_placeholder else None
    region = queue.region
    if url and not region:
        region = url.region
    if folder and not region:
        region = cloud.bucket_region(bucket_and_prefix(folder)[0])
    if url:
        return cloud.arn("sqs", region or cloud.queue_region, url.name, url.account)
    if folder is None or region is None:
        raise no_folder_error()
    destination = settings.destination
    identity = (
        folder.prefix,
        settings.job,
        destination.catalog or "",
        destination.namespace,
        destination.table,
        destination.location or "",
    )
    return cloud.arn("sqs", region, resource_name(settings.job, *identity))


def resource_name(stem: str, *identity: str) -> str:
    """Returns a name for a queue or topic: a readable stem, and a hash of what identifies it."""
    return f"icefeed-{re.sub(r'[^A-Za-z0-9_]+', '-', stem)[:_LONGEST_STEM]}-{digest(*identity)}"


def no_folder_error() -> ConfigError:
    return ConfigError(
        "The config does not name one folder on S3. Give it: --path s3://bucket/prefix/."
    )
