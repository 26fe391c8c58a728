"""Where the feeds of a config write and read, so that none takes another's files for its own."""

from icefeed.storage.files import canonical


class Places:
    """URLs without a slash at the end. For any thread."""

    def __init__(self) -> None:
        self.written: set[str] = set()
        self.sources: set[str] = set()

    def add_written(self, *locations: str) -> None:
        self.written.update([canonical(location).rstrip("/") for location in locations])

    def add_sources(self, *locations: str) -> None:
        self.sources.update([canonical(location).rstrip("/") for location in locations])

    def is_written(self, url: str, below: str = "") -> bool:
        """By a place that is deeper than `below`."""
        at = len(below.rstrip("/"))
        while (at := f"{url}/".find("/", at + 1)) > 0:
            if url[:at] in self.written:
                return True
        return False
