"""All the feeds of a config."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from icefeed.api.feed import Configured, Feed, SparkSession
from icefeed.api.running import Running
from icefeed.commands.status import Status
from icefeed.discovery.paths.folder import OUTSIDE
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.engines.resources import Resources
from icefeed.errors import ConfigError, IcefeedError, Problem
from icefeed.feed.report import Result
from icefeed.job.registry import FeedRegistry, FeedSpec, check_chosen, exactly
from icefeed.job.supervisor import Supervisor
from icefeed.job.wiring import Wiring
from icefeed.ledger.runs import Failure
from icefeed.logs import log_prefix, redacted
from icefeed.retry import Retry
from icefeed.storage.files import canonical

if TYPE_CHECKING:
    from icefeed.clouds.aws.provisioning.commands import AwsCommands


class Feeds(Configured, Mapping[str, Feed]):
    """The feeds of a config, by their names. A config without `feeds` is one feed.

    The folders of `for_each_folder` are listed when a feed is first asked for, and anew by a run.
    """

    def _set_up(self) -> None:
        self._chosen: Sequence[str] = ()
        self._finds_emptied = True

    @property
    def is_single(self) -> bool:
        """Whether the config has no `feeds`."""
        return self._config.is_single

    def select(self, *names: str) -> Self:
        """Returns only some feeds, as `--feed` does: by name, table, key under `feeds` or glob."""
        selected = copy(self)
        selected._chosen = names or self._chosen
        return selected

    def for_preview(self) -> Self:
        """Returns the feeds without those of emptied folders, which it takes a catalog to find."""
        selected = copy(self)
        selected._finds_emptied = False
        return selected

    def holding(self, *paths: str) -> Self:
        """Returns the feeds whose sources hold all these paths; or all feeds, if none does."""

        def holds_all(spec: FeedSpec) -> bool:
            selection = Selection.of(spec.settings)
            return all(selection.skip_reason(canonical(path)) != OUTSIDE for path in paths)

        return self.select(*(exactly(s.name) for s in self._specs if paths and holds_all(s)))

    def __iter__(self) -> Iterator[str]:
        return (spec.name for spec in self._specs if not spec.error)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Feed:
        """Returns a feed by its name. A table's name or a key will do, if only one feed has it."""
        feeds = [spec for spec in self._specs if not spec.error]
        found = [m for m in feeds if m.name == name] or [m for m in feeds if m.is_chosen([name])]
        if len(found) != 1:
            raise KeyError(name)
        return self._feed(found[0], None)

    @property
    def refused(self) -> dict[str, str]:
        """Why some folders have no feed, such as two whose names collide."""
        return {m.name: redacted(str(m.error)) for m in self._specs if m.error}

    def each(self) -> Generator[Feed, None, None]:
        """Yields each feed. They share their workers or one Spark, and the log names each."""
        with Resources.for_config(self._config) as resources:
            for spec in self._specs:
                if spec.error:
                    continue
                with log_prefix(None if self.is_single else spec.name):
                    yield self._feed(spec, resources)

    def check(
        self,
        connect: bool = False,
        spark: SparkSession = None,
        on_pass: Callable[[str, str], object] = lambda _key, _found: None,
    ) -> list[Problem]:
        """Checks each feed, and puts its name before the keys. Only `connect` lists the folders."""
        if self.is_single:
            return next(iter(self.values())).check(connect, spark, on_pass)
        if not connect:
            config = self._config
            feeds = (Feed._from_feeds(config, one, Places(), None) for one in config.all_settings)
            return list(dict.fromkeys(problem for feed in feeds for problem in feed.check()))
        problems = [Problem(name, why) for name, why in self.refused.items()]
        for feed in self.each():
            found = feed.check(True, spark, partial(_pass_with_name, on_pass, feed.name))
            problems += [Problem(f"{feed.name}/{one.key}", one.message) for one in found]
        return problems

    def run_once(
        self, spark: SparkSession = None, on_batch: Callable[[Result], object] | None = None
    ) -> dict[str, Result]:
        """Loads all that is waiting. If feeds fail, it finishes the rest and raises FeedsFailed."""
        supervisor = Supervisor(self._config, self._chosen, spark, once=True, on_batch=on_batch)
        supervisor.run()
        return supervisor.results()

    def start(
        self,
        spark: SparkSession = None,
        on_batch: Callable[[Result], object] | None = None,
        once: bool = False,
    ) -> Running[dict[str, Result]]:
        """Loads files as they land, in threads. A feed that fails is started again.

        `on_batch` is called from each feed's thread.
        """
        supervisor = Supervisor(self._config, self._chosen, spark, once=once, on_batch=on_batch)
        return Running(supervisor, dict)

    def status(
        self, *globs: str, since: datetime | None = None, spark: SparkSession = None
    ) -> dict[str, Status]:
        """Returns each feed's status. That of one which cannot be asked has a `failure`."""
        found = {}
        for feed in self.each():
            try:
                found[feed.name] = feed.status(*globs, since=since, spark=spark)
            except IcefeedError as error:
                if self.is_single:
                    raise
                path = feed.settings.source.file.path or ""
                found[feed.name] = Status(feed.name, path, failure=Failure(redacted(str(error))))
        return found | {n: Status(n, "", failure=Failure(why)) for n, why in self.refused.items()}

    def aws(self, path: str | None = None) -> "AwsCommands":
        """Returns the commands of `icefeed aws`, for this folder or those of the config."""
        from icefeed.clouds.aws.provisioning.commands import AwsCommands

        config = self._config
        specs = [FeedSpec(one.job, key, one) for key, one in config.fixed.items()]
        specs += [FeedSpec(e.key, e.key, one) for e, some in config.templates for one in some]
        check_chosen(specs, config, self._chosen)
        if path and not self.is_single:
            raise ConfigError("--path is for a config without `feeds`. Give each feed its path.")
        chosen = [spec.settings for spec in specs if spec.is_chosen(self._chosen)]
        conf = Wiring(chosen[0], None, Retry()).conf
        return AwsCommands(config, chosen, conf, path)

    @property
    def entries(self) -> list[str]:
        """The feeds that the config itself names, and the key of each `for_each_folder`."""
        config = self._config
        return [one.job for one in config.fixed.values()] + [e.key for e, _ in config.templates]

    @cached_property
    def _registry(self) -> FeedRegistry:
        with Resources.for_config(self._config) as resources:
            registry = FeedRegistry(self._config, None, resources, self._finds_emptied)
            registry.begin()
        return registry

    @property
    def _specs(self) -> list[FeedSpec]:
        """The chosen feeds and refused folders."""
        specs = [*self._registry.feeds, *self._registry.refusals]
        check_chosen(specs, self._config, self._chosen)
        return [spec for spec in specs if spec.is_chosen(self._chosen)]

    def _feed(self, spec: FeedSpec, resources: Resources | None) -> Feed:
        return Feed._from_feeds(self._config, spec.settings, self._registry.places, resources)


def _pass_with_name(on_pass: Callable[[str, str], object], feed: str, key: str, found: str) -> None:
    on_pass(f"{feed}/{key}", found)
