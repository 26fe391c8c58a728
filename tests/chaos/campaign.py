"""Each driver meets a mishap or two, and is then killed. The seed fixes all but the timing."""

import contextlib
import os
import random
import re
import shutil
import signal
import time
from collections import Counter
from itertools import cycle

import psutil

from icefeed.engines.spark.jvm import translating_errors
from icefeed.retry import Retry
from tests.chaos.changer import Changer
from tests.chaos.driver import COMMITTED, LOST, REFUSED, SHARE_OF_FAULTS
from tests.chaos.uploader import Deliverer, Uploader
from tests.support import faults
from tests.support.gateway import HANG_UP
from tests.support.processes import ROOT, wait_for

KILLS = int(os.environ.get("ICEFEED_CHAOS_KILLS", 0))
SEED = os.environ.get("ICEFEED_CHAOS_SEED", "1")

_SHARE_KILLED_WHILE_STARTING = 0.15
_FROZEN_AT_MOST_SECONDS = 40


def differences(found, expected):
    """What is missing, and what is there too often."""
    found, expected = Counter(found), Counter(expected)
    return sorted(expected - found), sorted(found - expected)


class Campaign:
    def __init__(self, feed, processes, gateway, has_queue, seed, many=None, rival_engine=None):
        """`many` is a config with `feeds`, to run in place of the feed's own.

        With `rival_engine`, a second driver on that engine runs the same job all the while.
        """
        self._rival_engine = rival_engine
        self._rival = None
        self._many = many
        self.tally = Counter()
        self._feed, self._processes, self._gateway = feed, processes, gateway
        self._has_queue = has_queue
        self._dice = random.Random(seed)
        kind = _uploader_for(feed.settings())
        self.uploader = kind(feed, random.Random(seed), self.tally, has_queue, drops=not many)
        self._checkpoint = feed.folder / "checkpoint"
        self._drivers = []

    def run(self, kills, mishaps_a_driver):
        mishaps = [
            self._kill_workers,
            self._freeze,
            self._fail_s3,
            self._tidy,
        ]
        if self._feed.way != "local":
            mishaps.append(self._lose_checkpoint)
        if self._has_queue:
            mishaps.append(self._fail_sqs)
        turns = cycle(self._dice.sample(mishaps, len(mishaps)))
        with self.uploader:
            while self.tally["kills"] < kills:
                if self._many:
                    self._break_or_mend_a_feed()
                if self._rival_engine:
                    self._renew_rival()
                driver = self._start()
                if self.tally["kills"] > 2 and self._dice.random() < _SHARE_KILLED_WHILE_STARTING:
                    self._kill(
                        driver,
                        after_seconds=self._dice.uniform(0, 3 if self._feed.way == "local" else 12),
                    )
                    continue
                for _ in range(mishaps_a_driver):
                    if self._commits(driver):
                        next(turns)(driver)
                self._commits(driver, self._dice.randint(1, 4))
                self._kill(driver, after_seconds=self._dice.uniform(0, 0.6))
                self.uploader.check()
            if self._rival:
                self._kill_rival()
        logs = "".join(driver.log for driver in self._drivers)
        self.tally.update(
            {"commits refused": logs.count(REFUSED), "replies lost": logs.count(LOST)}
        )
        if self._many:
            self.tally["feeds failed"] = logs.count("chaos: this feed is broken")

    def count_batches(self):
        batches = {(row["batch"], row["previous_void"]) for row in self._feed.rows("_files")}
        self.tally.update(batches=len(batches), voided=sum(is_void for _, is_void in batches))

    def unsettle_catalog(self, gateway):
        """On the wire, where the client's own retries meet the faults too."""
        dice, outage = random.Random(self._dice.random()), {"until": 0.0}

        def is_commit(request):
            return request.headers.get("X-Amz-Target", "").endswith("UpdateTable")

        def refuse(request):
            if is_commit(request) and dice.random() < SHARE_OF_FAULTS:
                outage["until"] = time.monotonic() + dice.uniform(0.1, 3)
            if time.monotonic() < outage["until"]:
                self.tally["commits refused"] += is_commit(request)
                return dice.choice([HANG_UP, "InternalServiceException", "ThrottlingException"])
            return None

        def lose_reply(request, body):
            is_lost = is_commit(request) and dice.random() < SHARE_OF_FAULTS
            self.tally["replies lost"] += is_lost
            return None if is_lost else body

        gateway.refuse, gateway.edit = refuse, lose_reply

    def _break_or_mend_a_feed(self):
        """It is broken for two drivers out of three."""
        broken = self._many.with_name("broken")
        broken.unlink(missing_ok=True) if self.tally["kills"] % 3 == 2 else broken.touch()

    def _renew_rival(self):
        """Starts the rival. It is killed and started again for one driver in three."""
        if self._rival and self._dice.random() < 1 / 3:
            self._kill_rival()
        if not self._rival:
            engine, checkpoint = self._rival_engine, f"{self._checkpoint}-rival"
            self._rival = self._start(
                "--set", f"engine={engine}", "--set", f"checkpoint_location={checkpoint}"
            )
            self._rival.wait_for_log(COMMITTED)

    def _kill_rival(self):
        rival, self._rival = self._rival, None
        assert rival.is_running(), rival.log
        rival.kill()
        self.tally["rivals killed"] += 1
        self.tally["commits of rivals"] += rival.log.count(COMMITTED)

    def _start(self, *flags):
        seed, checkpoint = self._dice.random(), f"checkpoint_location={self._checkpoint}"
        arguments = (seed, "run", self._many or self._feed.conf, "--set", checkpoint, *flags)
        self._drivers.append(
            self._processes.python("-m", "tests.chaos.driver", *arguments, cwd=ROOT)
        )
        return self._drivers[-1]

    def _sees(self, driver, pattern, more=1):
        """Whether it is still running by then."""
        wanted = len(re.findall(pattern, driver.log)) + more
        wait_for(
            lambda: not driver.is_running() or len(re.findall(pattern, driver.log)) >= wanted,
            f"{pattern!r} in the log of driver {len(self._drivers) - 1}",
        )
        return driver.is_running()

    def _commits(self, driver, more=1):
        return self._sees(driver, COMMITTED, more)

    def _kill(self, driver, after_seconds):
        time.sleep(after_seconds)  # The random instant.
        assert driver.is_running(), driver.log
        self.tally["kills"] += 1
        driver.kill()

    def _kill_workers(self, driver):
        def busy_workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(driver.pid).children(recursive=True)
                if self._feed.way == "local":
                    return family
                return [p for p in family if "daemon" in " ".join(p.parent().cmdline()[:3])]

        killed = []

        def kill_in_a_read(request):
            if request.method == "GET" and "?" not in request.path and not killed:
                killed.extend(busy_workers() or ())
                for worker in killed:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        worker.kill()

        self._gateway.refuse = kill_in_a_read
        wait_for(lambda: killed or not driver.is_running(), "a worker at work")
        self._gateway.refuse = lambda _request: None
        self.tally["workers killed"] += len(killed)

    def _freeze(self, driver):
        """It may hold the catalog's lock, in which case the second can only wait."""
        time.sleep(self._dice.uniform(0, 0.6))
        driver.signal_all(signal.SIGSTOP)
        second = self._start("--set", f"checkpoint_location={self._checkpoint}-2")
        thaw_at = time.monotonic() + _FROZEN_AT_MOST_SECONDS
        second.wait_for(lambda: " row" in second.log or time.monotonic() > thaw_at, "a takeover")
        driver.signal_all(signal.SIGCONT)
        self.tally["freezes"] += 1
        wanted = second.log.count(COMMITTED) + driver.log.count(COMMITTED) + 6
        second.wait_for(lambda: (second.log + driver.log).count(COMMITTED) >= wanted, "a contest")
        self._kill(second, after_seconds=self._dice.uniform(0, 0.6))

    def _lose_checkpoint(self, _driver):
        shutil.rmtree(self._checkpoint, ignore_errors=True)
        self.tally["checkpoints deleted"] += 1

    def _fail_s3(self, driver):
        self._fail(driver, "s3", r"s3://.* Trying again")

    def _fail_sqs(self, driver):
        self._fail(driver, "sqs", f"{re.escape(self._feed.url)}.* Trying again")

    def _fail(self, driver, service, complaint):
        failure = self._dice.choice(["SlowDown", HANG_UP])
        self._gateway.refuse = lambda request: request.service == service and failure
        self._sees(driver, complaint, 2)
        self._gateway.refuse = lambda _request: None
        self.tally[f"{service} outages"] += 1

    def _tidy(self, _driver):
        def tidy():
            with translating_errors(
                "tidy up", may_conflict=True
            ):  # It may lose a race with the driver.
                faults.compact_and_expire(self._feed)

        if self._feed.spark:
            Retry(give_up_after_seconds=120).call(tidy)
        else:
            self._processes.icefeed("maintain", self._feed.conf).succeed()
        self.tally["outside compactions"] += 1


def _uploader_for(settings):
    if settings.destination.keys:
        return Changer
    return Deliverer if settings.has_deliveries else Uploader
