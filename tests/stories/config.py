"""The settings that a story draws, and the config that they make."""

from dataclasses import asdict, dataclass, field

# What arrives, the mode, and on_overwrite.
_ON_EITHER_ENGINE = [
    ("files", "append", "append"),
    ("files", "append", "append"),
    ("files", "append", "replace"),
    ("files", "append", "skip"),
    ("files", "replace", None),
    ("files", "replace", None),
    ("folders", "replace_delivery", None),
    ("folders", "replace", None),
    ("folders", "append", "skip"),
    ("manifests", "replace_delivery", None),
    ("manifests", "replace", None),
    ("manifests", "append", "append"),
]
_MERGES = [
    ("files", "upsert", "skip"),
    ("files", "history of snapshots", None),
    ("folders", "upsert of snapshots", None),
]


@dataclass
class Config:
    arrivals: str
    mode: str
    on_overwrite: str | None
    after_load: str
    lineage: bool
    tables: dict
    """The table of each feed. The feed `b` reads each row's `twin`, so it has ids of its own."""
    partitioned: bool
    is_widened: bool = False
    excluded: str | None = None
    with_decimals: set = field(default_factory=set)
    """The feeds whose `qty` has become a decimal, which takes a rebuild."""

    @property
    def takes_snapshots(self):
        return self.mode == "replace" or self.mode.endswith("of snapshots")

    @property
    def is_keyed(self):
        return self.mode.startswith(("upsert", "history"))

    @property
    def has_folders(self):
        return self.arrivals != "files"

    def describe(self):
        return ", ".join(f"{key} = {value}" for key, value in asdict(self).items() if value)

    def keys(self, place, source, warehouse):
        keys = {
            "source.file": {"format": "json", "min_file_age": 0, "include_existing": True},
            "source.file.path": place.location(source),
            "destination.warehouse": str(warehouse),
            "destination.mode": self.mode.split()[0],
            "destination.lineage": self.lineage,
            **place.keys,
        }
        if self.on_overwrite:
            keys["source.file.on_overwrite"] = self.on_overwrite
        if self.excluded:
            keys["source.file.exclude"] = [self.excluded]
        if self.arrivals == "folders":
            keys["source.delivery.folder"] = "dt=*"
        if self.arrivals == "manifests":
            keys["source.delivery.manifest"] = "*/manifest"
        if self.is_keyed:
            keys["destination.keys"] = ["id"]
            keys["destination.delete_missing"] = self.takes_snapshots
        if self.partitioned:
            keys["destination.partitions"] = ["qty"]
        return keys | {"feeds": {name: self._feed(name, place) for name in self.tables}}

    def _feed(self, name, place):
        """Only the feed `a` clears files away."""
        qty = "bigint" if self.is_widened else "int"
        schema = [
            {"name": "id", "type": "bigint", "from": "id" if name == "a" else "twin"},
            {"name": "qty", "type": "decimal(20,0)" if name in self.with_decimals else qty},
        ]
        keys = {"name": name, "source.schema": schema, "destination.table": self.tables[name]}
        if name == "a" and self.after_load != "keep":
            keys["source.after_load"] = {"action": self.after_load, "after": "0s"}
            if self.after_load == "move":
                keys["source.after_load.to"] = place.location("done")
        return keys


def draw_config(random, has_merges):
    arrivals, mode, on_overwrite = random.choice(
        _ON_EITHER_ENGINE + _MERGES if has_merges else _ON_EITHER_ENGINE
    )
    needs_lineage = mode == "replace_delivery" or on_overwrite == "replace"
    layouts = [{"a": "one"}, {"a": "one"}, {"a": "one"}, {"a": "one", "b": "two"}]
    if mode in ("append", "replace_delivery"):
        layouts.append({"a": "one", "b": "one"})
    return Config(
        arrivals,
        mode,
        on_overwrite,
        after_load=random.choice(["keep", "move", "delete"]),
        lineage=needs_lineage or random.random() < 0.7,
        tables=random.choice(layouts),
        partitioned=random.random() < 0.3,
    )
