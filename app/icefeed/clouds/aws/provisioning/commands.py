"""What `icefeed aws setup`, `teardown` and `policy` work out for a config."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.iam import policies
from icefeed.clouds.aws.provisioning.setup import NEW_TOPIC, Setup
from icefeed.clouds.aws.provisioning.target import Step, bucket_and_prefix, no_folder, queue_arn
from icefeed.clouds.aws.provisioning.teardown import teardown_steps
from icefeed.clouds.aws.source import bucket_access, queue_access
from icefeed.config import values
from icefeed.config.queue_url import QueueUrl
from icefeed.config.settings import Settings
from icefeed.discovery.folder import Folder
from icefeed.discovery.selection import Selection
from icefeed.errors import ConfigError
from icefeed.storage.files import is_s3


class AwsCommands:
    """Nothing changes until a step is made."""

    def __init__(self, settings: Settings, spark_conf: Mapping[str, str], path: str | None) -> None:
        self._settings = settings
        self._folders = folders = _folders(settings, path)
        self._where = settings, spark_conf, bucket_and_prefix(folders[0])[0] if folders else ""

    @cached_property
    def queue(self) -> str:
        """Its ARN."""
        return queue_arn(self._settings, next(iter(self._folders), None), self._cloud)

    def setup_steps(self, topic: str | None) -> list[Step]:
        if topic not in (None, NEW_TOPIC):
            try:
                values.arn("sns", "eu-central-1:123456789012:uploads")(topic)
            except ValueError as error:
                raise ConfigError(f"--topic: {error} Or write new.") from error
        if len(self._folders) != 1:
            raise no_folder()
        return Setup(self._cloud, *bucket_and_prefix(self._folders[0]), self.queue, topic).steps()

    def config_lines(self) -> list[str]:
        """To add to the config, once the queue is there."""
        found = self._cloud.find_queue(self.queue)
        return (
            list(_config_lines(self._settings, self._folders[0], QueueUrl(found.url), self.queue))
            if found
            else []
        )

    def teardown_steps(self) -> list[Step]:
        return teardown_steps(
            self._cloud, self.queue, [bucket_and_prefix(f)[0] for f in self._folders]
        )

    def policies(self) -> dict[str | None, dict[str, Any]]:
        """By the role that needs each; under None, the job's own."""
        if self._settings.source.queue and not self._folders:
            raise no_folder()
        if by_role := policies(self._settings, self._folders, queue_access(*self._where).region):
            return by_role
        raise ConfigError("The config names nothing on AWS, so the job needs no policy.")

    @cached_property
    def _cloud(self) -> Cloud:
        return Cloud(bucket_access(*self._where), queue_access(*self._where))


def _folders(settings: Settings, path: str | None) -> list[Folder]:

    file, queue = settings.source.file, settings.source.queue
    if path is not None:
        try:
            return [Folder(values.s3_path(path), ())]
        except ValueError as error:
            raise ConfigError(f"--path: {error}") from error
    if queue:
        return Selection(file, queue).folders
    return [Folder(file.path, ())] if file.path and is_s3(file.path) else []


def _config_lines(settings: Settings, folder: Folder, url: QueueUrl, arn: str) -> Iterator[str]:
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
