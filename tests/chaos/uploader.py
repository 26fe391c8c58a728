"""Uploads files with known row ids, and announces them as S3 does on a bad day."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.support import notifications

_SPARKS_BATCH_SECONDS = 8
_PAUSE_SECONDS = 0.5


class Uploader:
    def __init__(self, feed, dice, tally, announces, drops):
        self.files = {}
        """The good and the bad ids of each that counts."""
        self._drops = drops
        self._feed, self._dice, self._tally, self._announces = feed, dice, tally, announces
        self._ids = count()
        self._held = []
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def ids(self, folder="", bad=False):
        return [
            id_ for name, ids in self.files.items() if name.startswith(folder) for id_ in ids[bad]
        ]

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
                for found in self._turn(number):
                    if self._announces:
                        self._announce(notifications.direct(**found))
                if self._stop.wait(self._dice.uniform(0, 2 * _PAUSE_SECONDS)):
                    return

    def check(self):
        """What must hold at any moment."""

    def _turn(self, number):
        yield self._upload(f"{self._dice.randrange(10)}/{number}.json")

    def _upload(self, name):
        good = [next(self._ids) for _ in range(self._dice.randint(1, 40))]
        bad = [f"bad {next(self._ids)}" for _ in range(self._dice.choice([0, 0, 0, 1, 2]))]
        self.files[name] = good, bad
        self._tally.update(files=1, rows=len(good), rejects=len(bad))
        return self._feed.upload(name, self._dice.sample(good + bad, len(good + bad)))

    def _announce(self, message):
        fate = self._dice.choices(
            ["sent", "dropped", "repeated", "delayed"], [7, self._drops, 1, 1]
        )[0]
        self._tally[f"notifications {fate}"] += 1
        if fate in ("sent", "repeated"):
            self._feed.send(message)
        if fate in ("repeated", "delayed"):
            self._held.append(message)
        if len(self._held) > 5:
            self._feed.send(self._held.pop(self._dice.randrange(len(self._held))))


class Deliverer(Uploader):
    """Writes deliveries, and now and then one of them again, in other parts."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._writings = defaultdict(list)

    def check(self):
        """The table has each delivery whole, as it was written at some time, or not at all."""
        ids = set(self._feed.ids())
        for writings in list(self._writings.values()):
            shown = [writing for writing in writings if writing & ids]
            assert len(shown) <= 1
            assert all(writing <= ids for writing in shown)
            ids.difference_update(*shown)
        assert not ids
        self._tally["looks at the table"] += 1

    def _turn(self, number):
        feed, is_again = self._feed, number and self._dice.random() < 0.3
        folder = self._dice.choice(list(self._writings)[-8:]) if is_again else f"dt={number}/"
        old = [name for name in self.files if name.startswith(folder)]
        for name in (f"{folder}_SUCCESS", *old) if old else ():
            feed.s3.delete_object(Bucket=feed.bucket, Key=f"in/{name}")
            self.files.pop(name, None)
        for part in range(self._dice.randint(1, 4)):
            yield self._upload(f"{folder}{number}-{part}.json")
            self._stop.wait(self._dice.uniform(0, _PAUSE_SECONDS))
        self._writings[folder].append(set(self.ids(folder)))
        self._tally["deliveries written again" if old else "deliveries"] += 1
        yield feed.write(f"{folder}_SUCCESS", "")
        # Each is a batch of its own, and a Spark that is killed so often would never catch up.
        self._stop.wait(0 if feed.way == "local" else _SPARKS_BATCH_SECONDS)
