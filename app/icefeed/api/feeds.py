"""All the feeds of a config."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from icefeed.api.feed import Configured, Feed, SparkSession
from icefeed.commands.status import Status
from icefeed.discovery.paths.folder import OUTSIDE
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.engines.resources import Resources
from icefeed.errors import ConfigError, IcefeedError, Problem
from icefeed.feed.report import Result
from icefeed.job.registry import FeedRegistry, FeedSpec, exactly
from icefeed.job.running import Means, Running, shared_by
from icefeed.job.supervisor import check_chosen
from icefeed.job.wiring import Wiring
from icefeed.ledger.runs import Failure
from icefeed.logs import naming, redacted
from icefeed.retry import Retry
from icefeed.storage.files import canonical

if TYPE_CHECKING:
    from icefeed.clouds.aws.provisioning.commands import AwsCommands


class Feeds(Configured, Mapping[str, Feed]):
    """By their names. A config without `feeds` is one feed.

    The folders of `for_each_folder` are listed when a feed is first asked for, and anew by a run.
    """

    def _set_up(self) -> None:
        self._chosen: Sequence[str] = ()

    @property
    def is_single(self) -> bool:
        """The config has no `feeds`."""
        return self._config.is_single

    def select(self, *names: str) -> Self:
        """As `--feed`: each is a feed's name, its table's, a key under `feeds`, or a glob."""
        some = copy(self)
        some._chosen = names or self._chosen
        return some

    def holding(self, *paths: str) -> Self:
        """Those whose sources have all these paths, if any do; a bare name may be anywhere."""

        def has(member: FeedSpec) -> bool:
            selection = Selection.of(member.settings)
            return all(selection.skip_reason(canonical(path)) != OUTSIDE for path in paths)

        return self.select(*(exactly(m.name) for m in self._members if paths and has(m)))

    def __iter__(self) -> Iterator[str]:
        return (member.name for member in self._members if not member.error)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Feed:
        """A table's name or a key will do, if only one feed has it."""
        feeds = [member for member in self._members if not member.error]
        found = [m for m in feeds if m.name == name] or [m for m in feeds if m.is_among([name])]
        if len(found) != 1:
            raise KeyError(name)
        return self._feed(found[0], None)

    @property
    def refused(self) -> dict[str, str]:
        """Why some folders have no feed, such as two whose names collide."""
        return {m.name: redacted(str(m.error)) for m in self._members if m.error}

    def each(self) -> Generator[Feed, None, None]:
        """Meanwhile they share their workers, or one Spark, and the log names the one in hand."""
        with shared_by(self._config) as shared:
            for member in (member for member in self._members if not member.error):
                with naming(None if self.is_single else member.name):
                    yield self._feed(member, shared)

    def check(
        self,
        connect: bool = False,
        spark: SparkSession = None,
        on_pass: Callable[[str, str], object] = lambda _key, _found: None,
    ) -> list[Problem]:
        """As each feed's own, with its name before the keys. Only `connect` lists the folders."""
        if self.is_single:
            return next(iter(self.values())).check(connect, spark, on_pass)
        if not connect:
            config = self._config
            feeds = (Feed._among(config, one, Places(), None) for one in config.all_settings)
            return list(dict.fromkeys(problem for feed in feeds for problem in feed.check()))
        problems = [Problem(name, why) for name, why in self.refused.items()]
        for feed in self.each():
            found = feed.check(True, spark, partial(_named, on_pass, feed.name))
            problems += [Problem(f"{feed.name}/{one.key}", one.message) for one in found]
        return problems

    def run_once(
        self, spark: SparkSession = None, on_batch: Callable[[Result], object] | None = None
    ) -> dict[str, Result]:
        """If some feeds fail, it finishes the others and then raises FeedsFailed."""
        return Running(self._config, self._chosen, spark, True, on_batch, dict).run()

    def start(
        self,
        spark: SparkSession = None,
        on_batch: Callable[[Result], object] | None = None,
        once: bool = False,
    ) -> Running[dict[str, Result]]:
        """A feed that fails is started again. `on_batch` is called from each feed's thread."""
        return Running(self._config, self._chosen, spark, once, on_batch, dict).start()

    def status(
        self, *globs: str, since: datetime | None = None, spark: SparkSession = None
    ) -> dict[str, Status]:
        """What keeps a feed from being asked is its `failure`."""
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
        """What `icefeed aws` does, for this folder or the config's. No folder is listed."""
        from icefeed.clouds.aws.provisioning.commands import AwsCommands

        config = self._config
        members = [FeedSpec(one.job, key, one) for key, one in config.fixed.items()]
        members += [FeedSpec(e.key, e.key, one) for e, some in config.templates for one in some]
        check_chosen(members, config, self._chosen)
        if path and not self.is_single:
            raise ConfigError("--path is for a config without `feeds`. Give each feed its path.")
        chosen = [member.settings for member in members if member.is_among(self._chosen)]
        conf = Wiring(chosen[0], None, Retry()).conf
        return AwsCommands(config, chosen, conf, path)

    @property
    def entries(self) -> list[str]:
        """The feeds that the config itself names, and the key of each `for_each_folder`."""
        config = self._config
        return [one.job for one in config.fixed.values()] + [e.key for e, _ in config.templates]

    @cached_property
    def _roster(self) -> FeedRegistry:
        with shared_by(self._config) as shared:
            (roster := FeedRegistry(self._config, Means(None, shared))).begin()
        return roster

    @property
    def _members(self) -> list[FeedSpec]:
        check_chosen(members := self._roster.members, self._config, self._chosen)
        return [member for member in members if member.is_among(self._chosen)]

    def _feed(self, member: FeedSpec, shared: Resources | None) -> Feed:
        return Feed._among(self._config, member.settings, self._roster.places, shared)


def _named(on_pass: Callable[[str, str], object], feed: str, key: str, found: str) -> None:
    on_pass(f"{feed}/{key}", found)
