"""Runs each feed of a config in a thread, and starts again one that fails."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from icefeed.config.feeds import FeedsConfig
from icefeed.config.settings import Settings
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.finder import Subscription
from icefeed.discovery.queue.inbox import Inbox
from icefeed.discovery.queue.queue import Queue
from icefeed.discovery.queue.router import Router
from icefeed.discovery.queue.tally import Tally
from icefeed.errors import ConfigError, IcefeedError, JvmEnded, Stopped
from icefeed.events import Events
from icefeed.feed.report import Result
from icefeed.feed.schema.sampling import NothingToInfer
from icefeed.job.metrics_server import MetricsServer
from icefeed.job.registry import FeedRegistry, FeedSpec, Surroundings, Template
from icefeed.job.supervised import Supervised
from icefeed.logs import counted, log, naming
from icefeed.retry import GIVES_UP_SECONDS, Retry

FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 300.0
_WAKES_SECONDS = 0.2
_SHORTEST_LOOK_SECONDS = 1.0
# Events announce the new folders. A listing only finds those whose events were lost.
_LOOK_BESIDE_A_QUEUE_SECONDS = 300.0


class FeedsFailed(IcefeedError):
    """One run has finished the other feeds. `results` are those of all, each with its `error`."""

    def __init__(self, results: dict[str, Result]) -> None:
        failed = [f"\n  {name}: {one.error}" for name, one in results.items() if one.error]
        super().__init__(
            f"{len(failed):,} of {counted(len(results), 'feed')} failed:{''.join(failed)}"
        )
        self.results = results


class Means(Surroundings, Protocol):
    """What a supervisor needs of engines and clouds."""

    def load(self, feed: Supervised) -> None:
        """Until it fails, is stopped or, in one run, is done."""

    def queue(self, settings: Settings) -> Queue: ...


class Supervisor:
    """A config without `feeds` runs in the caller's thread, and its failure is raised."""

    def __init__(
        self,
        config: FeedsConfig,
        chosen: Sequence[str],
        once: bool,
        on_batch: Callable[[Result], object] | None,
    ) -> None:
        self.stop = threading.Event()
        self.feeds: dict[str, Supervised] = {}
        self._config = config
        self._chosen = chosen
        self._once = once
        self._on_batch = on_batch
        self._inboxes: dict[str, Inbox] = {}
        self._unstarted: SimpleQueue[Supervised] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._refused: set[str] = set()
        self._fatal: BaseException | None = None

    def run(self, means: Means) -> None:
        self._means = means
        self._roster = roster = FeedRegistry(self._config, means, self._admit)
        metrics = self._config.all_settings[0].metrics
        with ExitStack() as stack:
            if metrics.port and not self._once:  # One run may be beside the job that has the port.
                stack.enter_context(closing(MetricsServer(metrics, self.feeds, self._inboxes)))
            stack.callback(self._close_inboxes)
            if self._config.is_single:
                roster.begin()
                self._load(self._unstarted.get())
            else:
                self._run_all()
        if self._once and any(feed.failures for feed in self.feeds.values()):
            raise FeedsFailed({name: feed.reporter.result for name, feed in self.feeds.items()})

    def _close_inboxes(self) -> None:
        for inbox in list(self._inboxes.values()):
            inbox.close()

    def _run_all(self) -> None:
        try:
            self._roster.begin()
            check_chosen(self._roster.members, self._config, self._chosen)
            self._roster.warn_of_archives_in_sources()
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
            self._stopped()

    def _watch(self) -> None:
        templates = [t for t in self._roster.templates if self._may_be_chosen(t)]
        look_at = {template: time.monotonic() + _look_seconds(template) for template in templates}
        # There may be no folder yet, and then no feed that would ask the queue.
        awaiting = [t.settings for t in templates if t.settings.source.queue]
        while not self.stop.is_set():
            self._note_refusals()
            is_awaiting = sum(map(self._awaits_folders, awaiting))
            self._start_new()
            if self._once and not (is_awaiting or any(t.is_alive() for t in self._threads)):
                self._note_refusals()
                return
            for template in () if self._once else templates:
                if time.monotonic() >= look_at[template]:
                    self._roster.look(template)
                    look_at[template] = time.monotonic() + _look_seconds(template)

    def _start_new(self) -> None:
        """Waits a moment for one."""
        try:
            feed = self._unstarted.get(timeout=_WAKES_SECONDS / (10 if self._once else 1))
            while True:
                self._threads.append(
                    threading.Thread(
                        target=self._keep_going,
                        args=(feed,),
                        name=f"icefeed-{feed.name}",
                        daemon=True,
                    )
                )
                self._threads[-1].start()
                feed = self._unstarted.get_nowait()
        except Empty:
            return

    def _admit(self, member: FeedSpec) -> None:
        """All feeds are routed, so that no message is deleted which another process is to load."""
        settings, share = member.settings, None
        is_chosen = member.is_among(self._chosen)
        events = Events(member.name)
        if settings.source.queue:
            inbox = self._inbox(settings, events)
            selection = Selection.of(settings, self._roster.places)
            if is_chosen:
                share = Subscription(inbox, inbox.router.add(selection, settings.source.file))
            else:
                inbox.router.add_foreign(selection)
        if is_chosen:
            self.feeds[member.name] = feed = self._supervised(member, events, share)
            self._unstarted.put(feed)

    def _supervised(
        self, member: FeedSpec, events: Events, share: Subscription | None
    ) -> Supervised:
        # One of many must not keep trying for ever, or nothing would say that it has failed.
        is_patient = self._config.is_single and not self._once
        retry = Retry(None if is_patient else GIVES_UP_SECONDS, stop=self.stop, events=events)
        return Supervised(member, retry, self._roster, share, self._once, self._on_batch)

    def _inbox(self, settings: Settings, events: Events | None = None) -> Inbox:
        queue, is_single = settings.source.queue, self._config.is_single
        assert queue
        assert queue.url
        if (url := queue.url.text) not in self._inboxes:
            events = events if events and is_single else Events(f"queue:{queue.url.name}")
            retry = Retry(GIVES_UP_SECONDS if self._once else None, stop=self.stop, events=events)
            templates = [
                template
                for template in self._roster.templates
                if (own := template.settings.source.queue) and own.url == queue.url
            ]
            lacks_feed = partial(self._roster.lacks_feed, templates=templates)
            router = Router(Tally(events), self._roster.places, lacks_feed)
            self._inboxes.setdefault(url, Inbox(router, queue, retry, self._once, not is_single))
        return self._inboxes[url]

    def _awaits_folders(self, settings: Settings) -> bool:
        inbox = self._inbox(settings)
        name = inbox.retry.events.feed
        if (failed := self.feeds.get(name)) and (self._once or not failed.is_due):
            return False
        try:
            inbox.open(partial(self._means.queue, settings))
            inbox.check()
            if failed:
                del self.feeds[name]
            return self._once and not inbox.is_drained()
        except IcefeedError as error:
            failed = failed or self._supervised(FeedSpec(name, name, settings), Events(name), None)
            self.feeds[name] = failed
            self._failed(failed, error)
            return False

    def _note_refusals(self) -> None:
        refused = {m.name: m for m in self._roster.refusals if m.is_among(self._chosen)}
        for name in self._refused - refused.keys():
            del self.feeds[name]
        for name in sorted(refused.keys() - self._refused):
            self.feeds[name] = feed = self._supervised(refused[name], Events(name), None)
            with naming(name):
                feed.fail(refused[name].error or IcefeedError(), None)
        self._refused = set(refused)

    def _may_be_chosen(self, template: Template) -> bool:
        return FeedSpec("", template.entry.key, template.settings).is_among(self._chosen) or any(
            set(word) & set("*?[") for word in self._chosen
        )

    def _keep_going(self, feed: Supervised) -> None:
        with naming(feed.name):
            while True:
                try:
                    self._load(feed)
                    return
                except Stopped:
                    return
                except BaseException as failure:  # noqa: BLE001
                    # A JVM cannot be started again in this process.
                    if isinstance(failure, JvmEnded) or not isinstance(failure, Exception):
                        self._fatal = self._fatal or failure  # `run` raises it.
                        self.stop.set()
                        return
                    pause = self._failed(feed, failure)
                finally:
                    if feed.share:
                        feed.share.inbox.suspend(feed.share.pending)
                if pause is None or self.stop.wait(pause):
                    return

    def _failed(self, feed: Supervised, failure: Exception) -> float | None:
        """Returns how long to wait before the next try, if there is to be one."""
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(feed.failures, 20), _LONGEST_PAUSE_SECONDS)
        feed.fail(failure, None if self._once else pause)
        return None if self._once else pause

    def _load(self, feed: Supervised) -> None:
        try:
            self._means.load(feed)
        except NothingToInfer as nothing:
            log.info("No record to infer a schema from yet, so no table was created.")
            feed.reporter.result.files_set_aside += nothing.unreadable_files
        except (Stopped, JvmEnded):
            if not self.stop.is_set():  # A signal to the whole process group also ends the JVM.
                raise
            if self._config.is_single:
                self._stopped()

    def _stopped(self) -> None:
        if self._once:
            raise IcefeedError(
                "Stopped before all files were loaded. Run again to go on."
            ) from None
        log.info("Stopped.")


def check_chosen(members: Sequence[FeedSpec], config: FeedsConfig, words: Sequence[str]) -> None:
    keys = [entry.key for entry, _ in config.templates]
    for word in words:
        if word not in keys and not any(member.is_among([word]) for member in members):
            known = [*keys, *(member.name for member in members)]
            listed = ", ".join(known[:20]) + ", …" * (len(known) > 20)
            raise ConfigError(f"There is no feed {word!r}. There are: {listed}.")


def _look_seconds(template: Template) -> float:
    settings = template.settings
    if settings.source.queue and template.is_listed:
        return _LOOK_BESIDE_A_QUEUE_SECONDS
    return max(settings.processing_time.seconds, _SHORTEST_LOOK_SECONDS)
