"""Runs icefeed's commands, through the API."""

from icefeed.engines.resources import Resources
from icefeed.job.registry import FeedRegistry
from icefeed.job.runner import FeedRunner
from icefeed.job.wiring import Wiring
from tests.support.feed.project import Project, retry
from tests.support.intake import share_of


class Operator(Project):
    def run(self, *overrides):
        return self.api(*overrides).run_once(self._given)

    def retry(self, *globs):
        return self.api().retry(*globs, spark=self._given)

    def reload(self, *globs, overrides=()):
        return self.api(*overrides).reload(*globs, rolled_back=not globs, spark=self._given)

    def undo(self, *globs, overrides=()):
        return self.api(*overrides).undo(*globs, rolled_back=not globs, spark=self._given)

    def rebuild(self, *overrides, **options):
        return self.api(*overrides).rebuild(**options, spark=self._given)

    def erase(self, column, *values, overrides=(), **options):
        return self.api(*overrides).erase(column, *values, **options, spark=self._given)

    def adopt(self, what, *overrides):
        return self.api(*overrides).adopt(what, self._given)

    def maintain(self, *overrides):
        return self.api(*overrides).maintain(self._given)

    def verify(self, *globs, **times):
        return self.api().verify(*globs, **times, spark=self._given)

    def explain(self, name):
        (found,) = self.api().explain(str(name), self._given)
        return found

    def status(self, *globs, since=None):
        return self.api().status(*globs, since=since, spark=self._given)

    def scan(self, where=None):
        return self.api().scan(where, self._given)

    def check(self, *overrides):
        """Returns what `check --connect` says of the catalog."""
        said = {}
        problems = self.api(*overrides).check(True, self._given, said.__setitem__)
        return (said | {problem.key: problem.message for problem in problems})["catalog"]

    def engine(self, *overrides):
        wiring = Wiring(self.settings(*overrides), self._given, retry())
        return self._until.enter_context(
            (wiring.open_spark if self._given else wiring.open_local)("load")
        )

    def job(self, *overrides):
        """Returns a runner that stays open, for a test that takes its steps one by one."""
        wiring, engine = (
            Wiring(self.settings(*overrides), self._given, retry()),
            self.engine(*overrides),
        )
        source, share = wiring.source(engine), None
        if queue := wiring.settings.source.queue:
            share = share_of(source.selection, wiring.settings.source.file, queue, wiring.retry)
            self._until.callback(share.inbox.close)
        registry = FeedRegistry(self.api(*overrides)._config, self._given, Resources())
        job = FeedRunner(wiring.settings, registry, wiring.retry, once=True, subscription=share)
        self._until.enter_context(job.open(engine, source))
        return job
