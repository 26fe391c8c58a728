"""A random story: a config, and then the steps of a producer, an operator and another writer.

All is drawn from the story's number, so one that breaks a law can be told again by itself.
"""

import random
import shutil
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import time_machine

import icefeed
from icefeed import hooks
from tests.stories.config import PACKINGS, draw_config
from tests.stories.laws import Command, Laws
from tests.stories.places import Bucket, Disk, ServedDisk
from tests.stories.producer import Producer
from tests.stories.records import FILTERED, PEOPLE, RECURRING_KEYS, REFUSED, TOO_WIDE, RecordSource
from tests.stories.tables import Tables
from tests.support import faults

_STEPS = 3, 10
"""The fewest and the most, besides the runs between them."""

_FILES = ["export.json", "b.json", "sub/c.json"]
_PARTS = ["a.json", "b.json", "c.json"]
_FOLDERS = ["dt=1", "dt=2", "dt=3"]
_FAULT_POINTS = [*faults.BATCH_POINTS, "after_copy", "before_removal", "after_setting_aside"]
_ERASURE_POINTS = ["after_ledger", "erase_counted", "erase_deleted", "expiry_landed"]
_FOREIGN_FILES = ["data/notes.csv", "data/_backup/00000-0-kept.parquet", "metadata/README"]
_DAY = 24 * 3600

_WEIGHTS = {}


def step(weight):
    """Makes a method one of the steps, drawn so much more often than the rarest."""

    def register(method):
        _WEIGHTS[method] = weight
        return method

    return register


class Story:
    """Each step is followed by the laws, and most by a run. To be closed."""

    def __init__(self, number, way="local", spark=None, moto=None, has_queue=False, sftp=None):
        self.random = random.Random(number)
        self.way = way
        self.has_queue = has_queue
        self.is_on_disk = not moto
        self.told = []
        self._until = ExitStack()
        self._configs = {}
        self._with_strange_drafts = set()
        """The tables that may have a killed rebuild's files, in partitions that they never had."""
        self._clock = None
        self._latest_seconds = 0
        self.home = Path(self._until.enter_context(tempfile.TemporaryDirectory())).resolve()
        project = self.home / "project"
        (project / "in").mkdir(parents=True)
        self.config = draw_config(self.random)
        self.config.packing = PACKINGS[number % len(PACKINGS)]
        if self.config.may_grow and self.config.on_overwrite == "append":
            self.config.is_by_content = self.chance(0.5)
        # The laws read Iceberg with pyiceberg, which cannot open a table with a variant.
        self.config.has_variant = way == "delta" and number % 2 == 0
        self._place_on_disk = partial(ServedDisk, server=sftp) if sftp else Disk
        place = Bucket(moto, has_queue) if moto else self._place_on_disk(project)
        has_deletes = self.config.is_keyed and self.config.merge.has_delete_when
        self._records = RecordSource(self.random, has_deletes)
        has_manifests = self.config.arrivals == "manifests"
        self.producer = Producer(
            place, has_manifests, self.told.append, self.draw_records, self.config.packed
        )
        self.tables = Tables(project, way, spark)
        self._until.callback(self.tables.close)
        self.laws = Laws(self.config, self.producer, self.tables)

    def close(self):
        self._until.close()

    def tell(self):
        self.told.append(self.config.describe())
        self.send_whole()
        self.run()
        steps = self.random.randint(*_STEPS)
        for method in self.random.choices([*_WEIGHTS], [*_WEIGHTS.values()], k=steps):
            self.producer.step += 1
            method(self)
        self.tables.forget()
        self.run(is_last=True)
        self.laws.tags_keep_their_rows()

    def take_a_row_away(self):
        self.told.append("another writer deletes a row")
        self.laws.verify_finds_a_row_that_is_taken_away("a", self.feeds()["a"])

    def feeds(self, project=None, **more):
        place, warehouse = self.producer.place, self.tables.warehouse
        if project:
            place, warehouse = self._place_on_disk(project), project / warehouse.name
        keys = self.config.keys(place, self.producer.source, warehouse)
        keys["engine"] = "local" if self.way == "local" else "spark"
        if self.way == "delta":
            keys |= {"destination.format": "delta", "destination.catalog": "icefeed"}
        if (text := repr(keys | more)) not in self._configs:
            self._configs[text] = icefeed.Feeds.from_dict(keys | more)
        return self._configs[text]

    def run(self, is_last=False):
        """One feed after the other, so that a number always tells the same story."""
        feeds = self.feeds()
        for name in self.random.sample(sorted(feeds), len(feeds)):
            result = feeds[name].run_once(self.tables.spark)
            self.told.append(f"{name} runs: {_fates(result)}")
            self.laws.check()
            # A difference lasts, and `verify` takes as long as a run.
            self.laws.check_after_run(name, feeds[name], verifies=is_last or self.chance(0.2))

    def maybe_run(self):
        if self.chance(0.75):
            self.run()

    def chance(self, share):
        return self.random.random() < share

    def any_feed(self):
        return self.random.choice(sorted(self.config.tables))

    def any_quality(self):
        return self.random.choices(["good", "with a reject", "broken"], [7, 2, 1])[0]

    # The producer

    def send_whole(self, quality="good"):
        """Sends a file or a whole delivery, under a name that may have been used before."""
        if self.config.has_folders:
            folder, names = self.random.choice(_FOLDERS), self.random.sample(_PARTS, 2)
            self.producer.deliver(folder, zip(names, ["good", quality], strict=True))
            self.mark(folder)
        else:
            is_backdated = self.is_on_disk and self.chance(0.1)
            self.producer.send(self.random.choice(_FILES), quality, is_backdated)

    def draw_records(self, name, quality):
        """Returns what a merge's file has besides its own rows: records of keys that recur."""
        config, notes = self.config, ["a", "a", "b", None, None]
        if not config.is_keyed:
            return []
        if config.takes_snapshots:
            # A snapshot has each key once. A rejected record would keep the key's earlier row.
            part = _PARTS.index(name.partition("/")[2]) if config.has_folders else 0
            keys = self.random.sample(
                RECURRING_KEYS[part :: len(_PARTS)], self.random.randint(1, 2)
            )
            return [self._records.draw(key, [*notes, FILTERED]) for key in keys]
        if config.mode == "history" and not config.merge.has_order_by:
            keys = self.random.sample(RECURRING_KEYS[:4], 3)  # A file's records all have its time.
        else:
            keys = self.random.choices(RECURRING_KEYS[:4], k=4)
        quantities = [1, TOO_WIDE] if quality == "with a reject" else [1]
        return [
            self._records.draw(key, [*notes, FILTERED, REFUSED], self.random.choice(quantities))
            for key in keys
        ]

    def mark(self, folder, share=0.85):
        if folder in _FOLDERS and self.chance(share):
            # A part that two snapshots share would have no place in their order.
            self.producer.mark(folder, self.chance(0.3) and not self.config.takes_snapshots)

    def any_sent(self, contents):
        return self.random.choice([c for c in contents if c.folder != "shared"] or [None])

    @step(6)
    def sends(self):
        self.send_whole(self.any_quality())
        self.maybe_run()

    @step(6)
    def resends(self):
        """Other content under a file's name; or a late or corrected part of a delivery."""
        earlier = self.any_sent(self.producer.contents)
        if self.config.has_folders:
            self.producer.send(f"{earlier.folder}/{self.random.choice(_PARTS)}", self.any_quality())
            self.mark(earlier.folder)
        else:
            self.producer.send(earlier.name, self.any_quality())
        self.maybe_run()

    @step(8)
    def appends(self):
        """To a plain file. A feed may run while its last line is half written."""

        def run_meanwhile():
            self.told.append(
                f"  and {(feed := self.any_feed())} runs before the last line is whole"
            )
            self.feeds()[feed].run_once(self.tables.spark)

        plain = [content for content in self.producer.present() if content.data.startswith(b"{")]
        if self.config.may_grow and (content := self.any_sent(plain)):
            is_halved = self.chance(0.3)
            self.producer.append(content, self.any_quality(), run_meanwhile if is_halved else None)
            if is_halved or self.chance(0.75):
                self.run()

    @step(6)
    def rotates(self):
        if self.config.is_by_content and (content := self.any_sent(self.producer.present())):
            self.producer.rotate(content, compresses=self.chance(0.5))
            self.maybe_run()

    @step(4)
    def touches(self):
        if content := self.any_sent(self.producer.present()):
            self.producer.touch(content)
            self.mark(content.folder)
        self.maybe_run()

    @step(2)
    def removes(self):
        if content := self.any_sent(self.producer.present()):
            self.producer.remove(content)
            self.mark(content.folder)
        self.maybe_run()

    @step(2)
    def marks_again_or_links(self):
        """A link gives a folder or a file a second name in the source."""
        if self.config.has_folders:
            self.mark(self.any_sent(self.producer.contents).folder, share=1)
        elif self.is_on_disk:
            archive = ["../done"] if self.config.after_load == "move" else []
            to = self.random.choice(["sub", "export.json", *archive])
            link = self.producer.place.home / self.producer.source / f"to-{Path(to).name}"
            if not link.is_symlink():
                self.told.append(f"link {link.name} -> {to}")
                link.symlink_to(to)
        self.maybe_run()

    # The operator

    @step(3)
    def crashes(self):
        self.send_whole(self.any_quality())
        self.told.append(f"{(feed := self.any_feed())} runs")
        points = [*_FAULT_POINTS, "after_deletes"] if self.config.is_keyed else _FAULT_POINTS
        with self.crashing_at(self.random.choice(points)):
            self.feeds()[feed].run_once(self.tables.spark)
        self.laws.check()
        self.maybe_run()

    @contextmanager
    def crashing_at(self, point):
        """The command may well end without having come to that point."""
        try:
            with _acting_at(point, faults.crash):
                yield
        except faults.Crash:
            self.told.append(f"  and crashes {point}")

    @step(3)
    def retries(self):
        self.command("retry", names=self.chance(0.5))

    @step(4)
    def reloads(self):
        if self.config.lineage and not self.config.is_keyed:
            self.command("reload")

    @step(3)
    def undoes(self):
        self.command("undo", keep_rows=self.chance(0.25))

    def command(self, name, names=True, **options):
        """Names a file, or a delivery's folder. A refusal must leave all as it was."""
        feed, contents = self.any_feed(), self.producer.contents
        picked = self.any_sent(contents)
        globs = [picked.folder if self.config.has_folders else picked.name] if names else []
        named = {c for c in contents if c.names.intersection(globs) or c.folder in globs}
        self.told.append(f"{feed} is to {name} {globs} {options}")
        try:
            result = getattr(self.feeds()[feed], name)(*globs, spark=self.tables.spark, **options)
        except icefeed.IcefeedError as error:
            if name == "retry":
                raise
            self.told.append(f"  refused: {error}")
            self.laws.check()
            return
        self.told.append(f"  {_fates(result)}")
        if name == "undo":  # It puts a failed delivery aside with all its parts.
            parts = self.producer.named.get(globs[0], ())
            self.laws.seen[feed].left_out |= named | {c for c in contents if c.name in parts}
        self.laws.check(None if options.get("keep_rows") else Command(name, feed, named))

    @step(4)
    def rebuilds(self, feed=None, may_crash=True):
        """With another type, other partitions or lineage, unless it does not land."""
        config, feed = self.config, feed or self.any_feed()
        table = config.tables[feed]
        if [*config.tables.values()].count(table) == 1 and self.chance(0.6):
            was_retyped = feed in config.with_decimals
            config.with_decimals.add(feed)
        else:
            was_retyped = True
        config.partitioned ^= self.chance(0.3)
        config.lineage |= self.chance(0.3)
        self.told.append(f"{feed} is to rebuild: {config.describe()}")
        before = self.tables.generation(table)
        point = self.random.choice(["after_rebuild_step", *faults.BATCH_POINTS])
        with self.crashing_at(point if may_crash and self.chance(0.3) else None):
            try:
                result = self.feeds()[feed].rebuild(spark=self.tables.spark)
            except icefeed.IcefeedError as error:
                self.told.append(f"  refused: {error}")
                assert self.laws.may_refuse_to_rebuild(feed)
            else:
                self.told.append(f"  {_fates(result)}")
        has_landed = self.tables.generation(table) != before
        if config.partitioned and has_landed:
            self._with_strange_drafts.discard(table)
        elif config.partitioned:
            self._with_strange_drafts.add(table)
        if not has_landed and not was_retyped:
            config.with_decimals.remove(feed)
        self.laws.check()
        self.maybe_run()

    @step(2)
    def erases(self):
        """The person of a file that has been sent, or of the next.

        Only a tag may keep a copy, or a killed rebuild in partitions that the table never had.
        """
        feed, tables = self.any_feed(), self.tables
        table = self.config.tables[feed]
        person = self.random.choice(PEOPLE[: len(self.producer.contents) + 1])
        id_ = person if feed == "a" else -person
        self.told.append(f"{feed} is to erase {id_}")
        before = tables.ids(table)
        erase = partial(self.feeds()[feed].erase, "id", id_, spark=tables.spark)
        try:
            if self.chance(0.4):
                with self.crashing_at(self.random.choice(_ERASURE_POINTS)):
                    erase()
            erase()
        except icefeed.IcefeedError as error:
            self.told.append(f"  failed: {error}")
            is_tagged = tables.tags and "The tag" in str(error)
            is_in_a_draft = table in self._with_strange_drafts and "does not use" in str(error)
            if not (is_tagged or is_in_a_draft):
                raise
        else:
            tables.forget()
            self.laws.an_erasure_takes_only_its_id_and_leaves_no_copy(feed, id_, before)
        self.laws.erased[table].add(id_)
        self.laws.tags_keep_their_rows()
        self.laws.check()
        self.maybe_run()

    @step(2)
    def maintains(self):
        if self.chance(0.5):
            self.shift_clock(2 * _DAY)
        feed = self.any_feed()
        more = {"destination.maintenance.max_snapshots": 1} if self.chance(0.5) else {}
        self.told.append(f"{feed} is maintained {more}")
        with self.crashing_at(self.random.choice(["expiry_checked", None, None, None])):
            self.feeds(**more)[feed].maintain(self.tables.spark)
        self.tables.forget()
        self.laws.tags_keep_their_rows()
        self.laws.check()

    @step(4)
    def edits_the_config(self):
        config = self.config
        what = self.random.choice(["type", "after_load", "overwrite", "exclude", "lineage", "path"])
        if what == "type":
            config.is_widened = True
        elif what == "after_load":
            config.after_load = self.random.choice(["keep", "move", "delete"])
        elif what == "overwrite" and config.mode == "append" and not config.is_by_content:
            replacing = ["replace"] if config.lineage and not config.has_folders else []
            config.on_overwrite = self.random.choice(["skip", "append", *replacing])
        elif what == "exclude" and not self.has_queue:  # No event would tell of the file again.
            config.excluded = None if config.excluded else "b.json"
        elif what == "lineage":
            config.lineage = True
        elif what == "path" and self.is_on_disk:
            source = f"in{self.producer.step}"
            (self.producer.place.home / source).mkdir()
            self.producer.move(source)
        self.told.append(config.describe())
        self.maybe_run()

    @step(1)
    def copies_the_project(self):
        """The original loads another file; two days later, someone works in the copy."""
        if not self.is_on_disk:
            return
        copy = self.home / f"copy{self.producer.step}"
        shutil.copytree(self.home / "project", copy, symlinks=True)
        self.send_whole()
        self.run()
        self.shift_clock(2 * _DAY)
        command = self.random.choice(["maintain", "run_once"])
        self.told.append(f"{command} in a copy from before that file")
        with suppress(icefeed.IcefeedError):
            getattr(self.feeds(copy)["a"], command)(self.tables.spark)
        self.tables.forget()
        self.laws.check()

    # Another writer, and the clock

    @step(4)
    def another_writer(self):
        what = self.random.choice(["appends", "alters", "tags", "leaves a file"])
        table, is_iceberg = self.config.tables[self.any_feed()], self.way != "delta"
        if self.is_clock_behind():
            what = "leaves a file"
        self.told.append(f"another writer {what}: {table}")
        if what == "leaves a file":
            path = self.tables.leave_file(table, self.random.choice(_FOREIGN_FILES))
            self.laws.foreign_files[path] = path.read_bytes()
        elif what == "appends" and not self.config.mode.startswith("history"):
            self.laws.foreign_ids[table].add(self.tables.append(table))
        elif what == "alters" and is_iceberg:
            self.tables.alter(table)
        elif what == "tags" and is_iceberg:
            self.tables.tag(table)
        self.laws.check()

    @step(2)
    def another_writer_overtakes_a_merge(self):
        """It appends once the merge has read the table, and before the merge commits."""
        config = self.config
        if config.mode not in ("upsert", "insert_missing") or self.is_clock_behind():
            return
        table = config.tables[feed := self.any_feed()]

        def append():
            self.told.append("  and another writer appends before it commits")
            self.laws.foreign_ids[table].add(self.tables.append(table))

        self.send_whole()
        self.told.append(f"{feed} runs")
        with _acting_at("before_rows", append):
            self.feeds()[feed].run_once(self.tables.spark)
        self.laws.check()
        self.maybe_run()

    @step(2)
    def rolls_back(self):
        """Another writer takes a batch or a rebuild back, and the operator deals with that."""
        table = self.config.tables["a"]
        if self.way == "delta" or [*self.config.tables.values()].count(table) > 1:
            return
        self.run()
        before = self.tables.head(table)
        with_decimals = set(self.config.with_decimals)
        self.random.choice([self.resends, self.sends, partial(self.rebuilds, "a", False)])()
        self.run()
        if self.is_clock_behind() or (after := self.tables.head(table)) == before:
            return
        self.told.append("another writer rolls back to before that")
        self.tables.roll_back(table, before)
        feed = self.feeds()["a"]
        for command in [feed.reload, feed.undo][self.chance(0.3) :]:
            try:
                result = command(rolled_back=True, spark=self.tables.spark)
            except icefeed.IcefeedError as error:
                self.told.append(f"  refused: {error}")
            else:
                self.told.append(f"  {command.__name__}: {_fates(result)}")
                if command == feed.undo:
                    self.config.with_decimals = with_decimals
                self.laws.after_rollback("a", is_accepted=command == feed.undo)
                break
        else:
            self.tables.roll_back(table, after)
        self.laws.check()
        self.maybe_run()

    @step(1)
    def the_clock_steps(self):
        self.shift_clock(self.random.choice([-600, -600, 2 * _DAY, 6 * _DAY]))
        self.sends()

    def is_clock_behind(self):
        """Then pyiceberg, as another writer, would spoil a table."""
        return time.time() < self._latest_seconds

    def shift_clock(self, seconds):
        """Only where this process's clock is the only one: not beside Java's or moto's."""
        if self.way != "local" or not self.is_on_disk:
            return
        self.told.append(f"the clock steps by {seconds} s")
        self._clock = self._clock or self._until.enter_context(time_machine.travel(time.time()))
        self._latest_seconds = max(self._latest_seconds, time.time())
        self._clock.shift(seconds)


@contextmanager
def _acting_at(point, action):
    observers = len(hooks.observers)
    faults.at(point, action)
    try:
        yield
    finally:
        del hooks.observers[observers:]


def _fates(result):
    return [
        " ".join(filter(None, ["/".join(f.path.split("/")[-2:]), f.outcome, f.reason]))
        for f in result.files
    ]
