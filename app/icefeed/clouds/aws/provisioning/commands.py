"""What `icefeed aws setup`, `teardown` and `policy` work out for a config."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.iam import policies
from icefeed.clouds.aws.provisioning.setup import NEW_TOPIC, Setup
from icefeed.clouds.aws.provisioning.target import Step, bucket_and_prefix, no_folder, queue_arn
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
    """For a config's chosen feeds. Nothing changes until a step is made."""

    def __init__(
        self,
        config: FeedsConfig,
        chosen: Sequence[Settings],
        spark_conf: Mapping[str, str],
        path: str | None,
    ) -> None:
        self._config = config
        self._chosen = chosen
        self._conf = spark_conf
        self._path = path

    def queues(self) -> list["QueueCommands"]:
        """If no feed names a queue, all those on S3 are to have one."""
        everyone, by_url = self._config.all_settings, defaultdict(list)
        wanting = [one for one in everyone if one.source.queue] or [
            one for one in everyone if _folders(one, self._path)
        ]
        for one in wanting or everyone:
            by_url[one.source.queue and one.source.queue.url].append(one)
        return [
            QueueCommands(feeds, chosen, self._conf, self._path, self._config.is_single)
            for feeds in by_url.values()
            if (chosen := [one for one in feeds if one in self._chosen])
        ]

    def policies(self) -> dict[str | None, dict[str, Any]]:
        """By the role that needs each; under None, the job's own."""
        feeds = []
        for settings in self._chosen:
            folders = _folders(settings, self._path)
            if settings.source.queue and not folders:
                raise no_folder()
            feeds.append(
                (settings, folders, queue_access(*_where(settings, self._conf, folders)).region)
            )
        if by_role := policies(feeds):
            return by_role
        raise ConfigError("The config names nothing on AWS, so the job needs no policy.")


class QueueCommands:
    """For the feeds of one queue, of which some may be `chosen`."""

    def __init__(
        self,
        feeds: Sequence[Settings],
        chosen: Sequence[Settings],
        spark_conf: Mapping[str, str],
        path: str | None,
        is_single: bool,
    ) -> None:
        self._settings = first = feeds[0]
        self._is_whole = len(chosen) == len(feeds)
        self._is_single = is_single
        self._folders = [folder for one in chosen for folder in _folders(one, path)]
        self._first_folders = _folders(first, path)
        where = _where(first, spark_conf, self._first_folders)
        self._cloud = Cloud(bucket_access(*where), queue_access(*where))

    @cached_property
    def queue(self) -> str:
        """Its ARN."""
        return queue_arn(self._settings, next(iter(self._first_folders), None), self._cloud)

    def setup_steps(self, topic: str | None) -> list[Step]:
        if topic not in (None, NEW_TOPIC):
            try:
                values.arn("sns", "eu-central-1:123456789012:uploads")(topic)
            except ValueError as error:
                raise ConfigError.at("--topic", f"{error} Or write new.") from error
        if not self._folders:
            raise no_folder()
        return Setup(
            self._cloud, list(map(bucket_and_prefix, self._folders)), self.queue, topic
        ).steps()

    def config_lines(self) -> list[str]:
        """To add to the config, once the queue is there."""
        if not (found := self._cloud.find_queue(self.queue)):
            return []
        folder = self._folders[0] if self._is_single else None
        return list(_config_lines(self._settings, folder, QueueUrl(found.url), self.queue))

    def teardown_steps(self) -> list[Step]:
        if not self._is_whole:
            raise ConfigError(
                "Other feeds need that queue too. Leave out --feed, or name them all."
            )
        return teardown_steps(
            self._cloud, self.queue, [bucket_and_prefix(f)[0] for f in self._folders]
        )


def _where(
    settings: Settings, spark_conf: Mapping[str, str], folders: Sequence[Folder]
) -> tuple[Settings, Mapping[str, str], str]:
    return settings, spark_conf, bucket_and_prefix(folders[0])[0] if folders else ""


def _folders(settings: Settings, path: str | None) -> list[Folder]:
    file, queue = settings.source.file, settings.source.queue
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
    """Without a `folder`, they are for `feeds`, each of which has its own."""
    queue, header = settings.source.queue, settings.source.file.header
    yield "source.queue {"
    yield f"  URL = {json.dumps(url.text)}"
    if url.region is None:
        yield f"  region = {arn.split(':')[3]}"
    if folder:
        if header is not None:  # With a queue, source.file.header no longer counts.
            yield f"  header = {json.dumps(header)}"
        include = list(queue.include if queue else ())
        if not any(pattern.rstrip("/") == folder.path.rstrip("/") for pattern in include):
            include.append(folder.path)
        yield f"  include = {json.dumps(include)}"
    if not (queue and queue.backfill):
        yield "  # Loads the files that are there already, and any whose notification is lost."
        yield (
            f"  backfill.path = {json.dumps(folder.path)}"
            if folder
            else "  backfill.interval = 24h"
        )
    yield "}"
