"""Uploads files with known row ids, and announces them as S3 does on a bad day."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.support import notifications

_PAUSE_SECONDS = 0.5


class Uploader:
    def __init__(self, feed, dice, tally, announces, drops):
        self.good, self.bad = [], []
        self.by_folder = defaultdict(list)
        self._drops = drops
        self._feed, self._dice, self._tally, self._announces = feed, dice, tally, announces
        self._ids = count()
        self._held = []
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self):
        self._running = self._pool.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._running.result()
        self._pool.shutdown()
        self._feed.send(*self._held)

    def _run(self):
        with self._feed.unannounced():
            for number in count():
                found = self._upload(f"{self._dice.randrange(10)}/{number}.json")
                if self._announces:
                    self._announce(notifications.direct(**found))
                if self._stop.wait(self._dice.uniform(0, 2 * _PAUSE_SECONDS)):
                    return

    def _upload(self, name):
        good = [next(self._ids) for _ in range(self._dice.randint(1, 40))]
        bad = [f"bad {next(self._ids)}" for _ in range(self._dice.choice([0, 0, 0, 1, 2]))]
        self.good += good
        self.bad += bad
        self.by_folder[name.partition("/")[0]] += good
        self._tally.update(files=1, rows=len(good), rejects=len(bad))
        return self._feed.upload(name, self._dice.sample(good + bad, len(good + bad)))

    def _announce(self, message):
        fate = self._dice.choices(
            ["sent", "dropped", "repeated", "delayed"], [7, self._drops, 1, 1]
        )[0]
        self._tally[f"notifications {fate}"] += 1
        self._feed.send(*[message] * (fate in ("sent", "repeated")))
        self._held += [message] * (fate in ("repeated", "delayed"))
        if len(self._held) > 5:
            self._feed.send(self._held.pop(self._dice.randrange(len(self._held))))
