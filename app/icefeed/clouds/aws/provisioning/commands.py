"""What `icefeed aws setup`, `teardown` and `policy` work out for a config."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.iam import FeedOnAws, policies
from icefeed.clouds.aws.provisioning.setup import NEW_TOPIC, Setup
from icefeed.clouds.aws.provisioning.target import (
    Step,
    bucket_and_prefix,
    no_folder_error,
    queue_arn,
)
from icefeed.clouds.aws.provisioning.teardown import teardown_steps
from icefeed.clouds.aws.source import bucket_access, queue_access
from icefeed.config import values
from icefeed.config.feeds import FeedsConfig
from icefeed.config.queue_url import QueueUrl
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder
from icefeed.discovery.paths.selection import Selection
from icefeed.errors import ConfigError
from icefeed.storage.files import is_s3


class AwsCommands:
    """The `icefeed aws` commands for a config's chosen feeds.

    They only plan: nothing changes until a step is made. `path` is the value of `--path`.
    """

    def __init__(
        self,
        config: FeedsConfig,
        chosen: Sequence[Settings],
        spark_conf: Mapping[str, str],
        path: str | None,
    ) -> None:
        self._config = config
        self._chosen = chosen
        self._spark_conf = spark_conf
        self._path = path

    def queues(self) -> list["QueueCommands"]:
        """Returns the commands for each queue that a chosen feed uses, or is to use."""
        feeds_by_url = defaultdict(list)
        for feed in self._feeds_needing_a_queue():
            url = feed.source.queue.url if feed.source.queue else None
            feeds_by_url[url].append(feed)
        queues = []
        for feeds in feeds_by_url.values():
            if chosen := [feed for feed in feeds if feed in self._chosen]:
                queues.append(
                    QueueCommands(
                        feeds,
                        chosen,
                        self._spark_conf,
                        self._path,
                        is_single=self._config.is_single,
                    )
                )
        return queues

    def _feeds_needing_a_queue(self) -> list[Settings]:
        """Returns the feeds that name a queue; failing that, those on S3; failing that, all."""
        feeds = self._config.all_settings
        if with_queue := [feed for feed in feeds if feed.source.queue]:
            return with_queue
        return [feed for feed in feeds if _folders(feed, self._path)] or feeds

    def policies(self) -> dict[str | None, dict[str, Any]]:
        """Returns the IAM policies by the role that needs each. None is the job's own identity."""
        feeds = []
        for settings in self._chosen:
            folders = _folders(settings, self._path)
            if settings.source.queue and not folders:
                raise no_folder_error()
            region = queue_access(settings, self._spark_conf, _first_bucket(folders)).region
            feeds.append(FeedOnAws(settings, folders, region))
        if by_role := policies(feeds):
            return by_role
        raise ConfigError("The config names nothing on AWS, so the job needs no policy.")


class QueueCommands:
    """`setup` and `teardown` for one queue, on behalf of the `chosen` ones among its `feeds`."""

    def __init__(
        self,
        feeds: Sequence[Settings],
        chosen: Sequence[Settings],
        spark_conf: Mapping[str, str],
        path: str | None,
        *,
        is_single: bool,
    ) -> None:
        first = feeds[0]
        self._settings = first
        self._are_all_chosen = len(chosen) == len(feeds)
        self._is_single = is_single
        self._folders = [folder for feed in chosen for folder in _folders(feed, path)]
        self._first_folders = _folders(first, path)
        bucket = _first_bucket(self._first_folders)
        self._cloud = Cloud(
            bucket_access(first, spark_conf, bucket), queue_access(first, spark_conf, bucket)
        )

    @cached_property
    def queue(self) -> str:
        """The queue's ARN."""
        return queue_arn(self._settings, next(iter(self._first_folders), None), self._cloud)

    def setup_steps(self, topic: str | None) -> list[Step]:
        if topic not in (None, NEW_TOPIC):
            try:
                values.arn("sns", "eu-central-1:123456789012:uploads")(topic)
            except ValueError as error:
                raise ConfigError.at("--topic", f"{error} Or write new.") from error
        if not self._folders:
            raise no_folder_error()
        prefixes = [bucket_and_prefix(folder) for folder in self._folders]
        return Setup(self._cloud, prefixes, self.queue, topic).steps()

    def config_lines(self) -> list[str]:
        """Returns the lines to add to the config, or none while the queue does not exist."""
        found = self._cloud.find_queue(self.queue)
        if not found:
            return []
        folder = self._folders[0] if self._is_single else None
        return list(_config_lines(self._settings, folder, QueueUrl(found.url), self.queue))

    def teardown_steps(self) -> list[Step]:
        if not self._are_all_chosen:
            raise ConfigError(
                "Other feeds need that queue too. Leave out --feed, or name them all."
            )
        buckets = [bucket_and_prefix(folder)[0] for folder in self._folders]
        return teardown_steps(self._cloud, self.queue, buckets)


def _first_bucket(folders: Sequence[Folder]) -> str:
    return bucket_and_prefix(folders[0])[0] if folders else ""


def _folders(settings: Settings, path: str | None) -> list[Folder]:
    """Returns the feed's folders on S3, or the one that `--path` names in their place."""
    file = settings.source.file
    queue = settings.source.queue
    if path is not None:
        try:
            if not is_s3(values.source_path(path)):
                raise ValueError("must be on S3: s3://bucket/prefix/.")
        except ValueError as error:
            raise ConfigError.at("--path", str(error)) from error
        return [Folder(path, ())]
    if queue and settings.source.cloud != "s3":
        raise ConfigError(
            "`icefeed aws` is for S3 and SQS. For this queue, see the commands in docs/clouds.md."
        )
    if queue:
        return Selection.of(settings).folders
    return [Folder(file.path, ())] if file.path and is_s3(file.path) else []


def _config_lines(
    settings: Settings, folder: Folder | None, url: QueueUrl, arn: str
) -> Iterator[str]:
    """Yields the `source.queue` section for the queue.

    Without a `folder`, it is for a config with `feeds`, each of which has its own.
    """
    queue = settings.source.queue
    header = settings.source.file.header
    yield "source.queue {"
    yield f"  URL = {json.dumps(url.text)}"
    if url.region is None:
        yield f"  region = {arns.region(arn)}"
    if folder:
        if header is not None:  # With a queue, source.file.header no longer counts.
            yield f"  header = {json.dumps(header)}"
        include = list(queue.include if queue else ())
        if not any(pattern.rstrip("/") == folder.path.rstrip("/") for pattern in include):
            include.append(folder.path)
        yield f"  include = {json.dumps(include)}"
    if not (queue and queue.backfill):
        yield "  # Loads the files that are there already, and any whose notification is lost."
        if folder:
            yield f"  backfill.path = {json.dumps(folder.path)}"
        else:
            yield "  backfill.interval = 24h"
    yield "}"
