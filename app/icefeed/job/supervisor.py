"""Runs the feeds of a config, each in a thread, and starts again one that fails."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from icefeed.config.feeds import FeedsConfig
from icefeed.config.settings import Settings
from icefeed.discovery.queue.finder import Subscription
from icefeed.engines.resources import Resources
from icefeed.errors import IcefeedError, JvmEnded, Stopped
from icefeed.events import Events, Metrics
from icefeed.feed.report import Result
from icefeed.job.metrics_server import MetricsServer
from icefeed.job.notify.notifier import Notifier
from icefeed.job.queues import Queues
from icefeed.job.registry import FeedRegistry, FeedSpec, check_chosen
from icefeed.job.runner import FeedRunner
from icefeed.job.templates import FeedTemplate
from icefeed.job.wiring import Wiring
from icefeed.logs import counted, log, log_prefix
from icefeed.retry import GIVES_UP_SECONDS, Retry

FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 300.0
_TICK_SECONDS = 0.2
_TICK_SECONDS_OF_ONE_RUN = 0.02
_SHORTEST_LOOK_SECONDS = 1.0
# Events announce the new folders. A listing only finds those whose events were lost.
_LOOK_BESIDE_A_QUEUE_SECONDS = 300.0


class FeedsFailed(IcefeedError):
    """Some feeds of one run have failed, and the others have finished.

    `results` has the result of every feed. That of a failed one has an `error`.
    """

    def __init__(self, results: dict[str, Result]) -> None:
        failed = [f"\n  {name}: {result.error}" for name, result in results.items() if result.error]
        super().__init__(
            f"{len(failed):,} of {counted(len(results), 'feed')} failed:{''.join(failed)}"
        )
        self.results = results


class Supervisor:
    """Runs the chosen feeds of a config until `stop` is set or, with `once`, all are done.

    The feed of a config without `feeds` runs in the caller's thread, and its failure is raised.
    """

    def __init__(
        self,
        config: FeedsConfig,
        chosen: Sequence[str],
        spark: Any,
        *,
        once: bool,
        on_batch: Callable[[Result], object] | None,
    ) -> None:
        self.stop = threading.Event()
        self.runners: dict[str, FeedRunner] = {}
        """By name. A refused folder or a failing queue has one too, which only holds its error."""
        self._config = config
        self._chosen = chosen
        self._spark = spark
        self._once = once
        self._on_batch = on_batch
        self._metrics = Metrics()
        self._resources = Resources.for_config(config)
        self._registry = FeedRegistry(config, spark, self._resources)
        self._queues = Queues(self._registry, self._metrics, self.stop, once)
        self._admitted = 0
        """How many of the registry's feeds have been routed and, if chosen, given a runner."""
        self._refused: set[str] = set()
        self._reopen_queue_at: dict[str, float] = {}
        self._queue_failures: dict[str, IcefeedError] = {}
        """By the name of each queue that cannot be opened, or has stopped receiving."""
        self._threads: list[threading.Thread] = []
        self._fatal: BaseException | None = None

    def run(self) -> None:
        metrics = self._config.all_settings[0].metrics
        with self._resources, ExitStack() as stack:
            if metrics.port and not self._once:  # One run may be beside the job that has the port.
                server = MetricsServer(metrics, self._metrics, self.runners, self._queues.inboxes)
                stack.enter_context(closing(server))
            stack.callback(self._queues.close)
            if self._config.is_single:
                self._run_only_feed()
            else:
                self._run_many_feeds()

    def results(self) -> dict[str, Result]:
        """Returns what each feed has done so far, by its name. For any thread."""
        return {name: runner.reporter.result for name, runner in self.runners.copy().items()}

    def _run_only_feed(self) -> None:
        self._registry.begin()
        (spec,) = self._registry.feeds
        events = Events(spec.name, metrics=self._metrics)
        subscription = None
        if spec.settings.source.queue:
            subscription = self._queues.subscribe(spec, only_feed=events)
        # It is not started again, so a job that keeps running never gives up on a passing fault.
        give_up_after_seconds = GIVES_UP_SECONDS if self._once else None
        runner = self._add_runner(spec.settings, events, subscription, give_up_after_seconds)
        try:
            runner.run()
        except (Stopped, JvmEnded):
            if not self.stop.is_set():  # A signal to the whole process group also ends the JVM.
                raise
            self._report_stop()

    def _run_many_feeds(self) -> None:
        registry = self._registry
        try:
            registry.begin()
            check_chosen([*registry.feeds, *registry.refusals], self._config, self._chosen)
            registry.overlaps.warn_of_archives_in_sources()
            self._watch()
        except Stopped:
            if not self.stop.is_set():
                raise
        finally:
            was_stopped = self.stop.is_set()
            self.stop.set()
            for thread in self._threads:
                thread.join()
        if self._fatal:
            raise self._fatal
        if was_stopped:
            self._report_stop()
        if self._once and any(runner.failures_in_a_row for runner in self.runners.values()):
            raise FeedsFailed(self.results())

    def _watch(self) -> None:
        """Starts the feeds, and then those of new folders as listings and queues find them."""
        templates = [t for t in self._registry.templates if self._may_be_chosen(t)]
        look_at = {template: time.monotonic() + _look_seconds(template) for template in templates}
        # There may be no folder yet, and then no feed that would ask the queue.
        with_queue = [t.settings for t in templates if t.settings.source.queue]
        notifiers = {
            template: Notifier(template.settings, template.entry.key) for template in templates
        }
        while not self.stop.is_set():
            self._start_new_feeds()
            self._record_refusals()
            may_bring_folders = [self._keep_queue_open(settings) for settings in with_queue]
            self._decide_on_announced_folders()
            if self._once:
                if not any(may_bring_folders) and not any(t.is_alive() for t in self._threads):
                    self._record_refusals()
                    self._notify_of_entries(notifiers)
                    return
                continue
            self._notify_of_entries(notifiers)
            for template in templates:
                if time.monotonic() >= look_at[template]:
                    self._registry.look(template)
                    look_at[template] = time.monotonic() + _look_seconds(template)

    def _notify_of_entries(self, notifiers: dict[FeedTemplate, Notifier]) -> None:
        """Tells the webhooks of failures that no feed has: refused folders, and their queue's."""
        refused = {
            spec.key: spec.error for spec in self._registry.refusals if spec.name in self._refused
        }
        for template, notifier in notifiers.items():
            failure = refused.get(template.entry.key)
            if template.settings.source.queue and not failure:
                queue_name = self._queues.inbox_for(template.settings).retry.events.feed
                failure = self._queue_failures.get(queue_name)
            if failure:
                notifier.failed(failure)
            else:
                notifier.worked()

    def _decide_on_announced_folders(self) -> None:
        """Takes or refuses the folders that the queues' receivers wait on. Waits a tick for one."""
        tick_seconds = _TICK_SECONDS_OF_ONE_RUN if self._once else _TICK_SECONDS
        for announced in self._queues.announced_folders(tick_seconds):
            self._registry.consider(announced.template, announced.folder)
            self._start_new_feeds()
            announced.decided.set()

    def _start_new_feeds(self) -> None:
        """Starts a thread for each chosen feed that the registry has taken since the last call."""
        new = self._registry.feeds[self._admitted :]
        self._admitted += len(new)
        # All are routed before any starts to receive, or a message of a later one would be deleted.
        runners = {}
        for spec in new:
            has_queue = spec.settings.source.queue is not None
            if spec.is_chosen(self._chosen):
                subscription = self._queues.subscribe(spec, only_feed=None) if has_queue else None
                events = Events(spec.name, metrics=self._metrics)
                runners[spec.name] = self._add_runner(spec.settings, events, subscription)
            elif has_queue:
                self._queues.leave_to_others(spec)
        for name, runner in runners.items():
            thread = threading.Thread(
                target=self._keep_running, args=(name, runner), name=f"icefeed-{name}", daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def _add_runner(
        self,
        settings: Settings,
        events: Events,
        subscription: Subscription | None = None,
        give_up_after_seconds: float | None = GIVES_UP_SECONDS,
    ) -> FeedRunner:
        """Adds a runner. By default it gives up in time, or nothing would say that it fails."""
        runner = FeedRunner(
            settings,
            self._registry,
            Retry(give_up_after_seconds, stop=self.stop, events=events),
            once=self._once,
            subscription=subscription,
            on_batch=self._on_batch,
        )
        self.runners[events.feed] = runner
        return runner

    def _keep_running(self, name: str, runner: FeedRunner) -> None:
        """Runs a feed in this thread, and again after a pause each time that it fails."""
        with log_prefix(name):
            while True:
                pause = self._run_until_failure(runner)
                if pause is None or self.stop.wait(pause):
                    return

    def _run_until_failure(self, runner: FeedRunner) -> float | None:
        """Runs a feed. Returns how long to wait before the next try, if there is to be one."""
        try:
            runner.run()
        except Stopped:
            return None
        except JvmEnded as failure:
            if not self.stop.is_set():  # A signal to the whole process group also ends the JVM.
                self._end_process(failure)  # A JVM cannot be started again in this process.
        except Exception as failure:  # noqa: BLE001
            return self._record_failure(runner, failure)
        except BaseException as failure:  # noqa: BLE001
            self._end_process(failure)
        finally:
            if runner.subscription:
                runner.subscription.inbox.suspend(runner.subscription.pending)
        return None

    def _end_process(self, failure: BaseException) -> None:
        """Stops all feeds, and has `run` raise the first such failure."""
        self._fatal = self._fatal or failure
        self.stop.set()

    def _record_failure(self, runner: FeedRunner, failure: Exception) -> float | None:
        """Records a failure, and returns the pause before the next try. One run has no next try."""
        pause = None
        if not self._once:
            doublings = min(runner.failures_in_a_row, 20)
            pause = min(FIRST_PAUSE_SECONDS * 2**doublings, _LONGEST_PAUSE_SECONDS)
        runner.record_failure(failure, pause)
        return pause

    def _keep_queue_open(self, settings: Settings) -> bool:
        """Keeps a template's queue receiving. Returns whether one run must go on waiting for it."""
        inbox = self._queues.inbox_for(settings)
        events = inbox.retry.events
        failing = self.runners.get(events.feed)
        if failing and (self._once or time.monotonic() < self._reopen_queue_at[events.feed]):
            return False
        try:
            inbox.open(lambda: Wiring(settings, self._spark, Retry(0)).source().open_queue())
            inbox.check()
            if failing:
                del self.runners[events.feed]
                del self._queue_failures[events.feed]
            return self._once and not inbox.is_drained()
        except IcefeedError as error:
            failing = failing or self._add_runner(settings, events)
            self._queue_failures[events.feed] = error
            pause = self._record_failure(failing, error)
            self._reopen_queue_at[events.feed] = time.monotonic() + (pause or 0)
            return False

    def _record_refusals(self) -> None:
        """Shows each refused folder as a failed feed, for as long as it is refused."""
        refused = {
            spec.name: spec for spec in self._registry.refusals if spec.is_chosen(self._chosen)
        }
        for name in self._refused - refused.keys():
            del self.runners[name]
            self._metrics.forget(name)
        for name in sorted(refused.keys() - self._refused):
            spec = refused[name]
            assert spec.error
            runner = self._add_runner(spec.settings, Events(name, metrics=self._metrics))
            with log_prefix(name):
                runner.record_failure(spec.error, again_in_seconds=None)
        self._refused = set(refused)

    def _may_be_chosen(self, template: FeedTemplate) -> bool:
        """Whether `--feed` may choose the feed of a folder that does not exist yet."""
        has_glob = any(set(word) & set("*?[") for word in self._chosen)
        entry = FeedSpec("", template.entry.key, template.settings)
        return has_glob or entry.is_chosen(self._chosen)

    def _report_stop(self) -> None:
        if self._once:
            raise IcefeedError(
                "Stopped before all files were loaded. Run again to go on."
            ) from None
        log.info("Stopped.")


def _look_seconds(template: FeedTemplate) -> float:
    """Returns how long to wait before a template's folders are listed again."""
    settings = template.settings
    if settings.source.queue and template.is_listed:
        return _LOOK_BESIDE_A_QUEUE_SECONDS
    return max(settings.processing_time.seconds, _SHORTEST_LOOK_SECONDS)
