"""A config with `feeds`, over the source and warehouse of a test's feed."""

import icefeed
from tests.support.feed import lines_of
from tests.support.queue_feed import QueueFeed


class Many:
    """`$in` in its text stands for the landing folder, here or on S3."""

    def __init__(self, feed):
        self.feed = feed
        self.conf = feed.conf
        self.write = feed.write
        self.root = f"s3://{feed.bucket}/in" if isinstance(feed, QueueFeed) else feed.source
        self.root = f"{feed.bucket}/in" if hasattr(feed, "cloud") else self.root
        feed.set("source.file.path = null", "destination.table = null")

    def set(self, *lines):
        self.feed.set(*(line.replace("$in", str(self.root)) for line in lines))
        return self

    def fixed(self, *names):
        return self.set(
            *(
                f'feeds.{name} {{ source.file.path = "$in/{name}", destination.table = {name} }}'
                for name in names
            )
        )

    def folders(self, *lines):
        entry = 'for_each_folder = "$in/{table}/", destination.table = "{table}"'
        return self.set(f"feeds.all {{ {entry} }}", *lines)

    def upload(self, name, ids):
        return self.write(name, lines_of(ids))

    def api(self, *overrides):
        return icefeed.Feeds.from_file(self.conf, overrides)

    def run(self, *names):
        """The rows that each feed has loaded."""
        results = self.api().select(*names).run_once(self.feed._given)
        return {name.removeprefix("default."): one.rows_loaded for name, one in results.items()}

    def start(self, **options):
        return self.api().start(self.feed._given, **options)

    def status(self):
        return self.api().status(spark=self.feed._given)

    def table(self, name):
        """The test's feed, turned to that table."""
        schema, _, self.feed.table = name.rpartition(".")
        self.feed.schema = schema or "default"
        return self.feed

    def ids(self, name):
        """None while there is no such table."""
        feed = self.table(name)
        if feed.format == "delta":
            return feed.ids() if (feed.place() / "_delta_log").exists() else None
        has_catalog = (feed.warehouse / "catalog.db").exists()
        exists = has_catalog and feed.reader().table_exists(f"{feed.schema}.{feed.table}")
        return feed.ids() if exists else None
