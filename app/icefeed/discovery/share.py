"""How much backfill a batch may carry: little enough that a fresh event need not wait long."""

from icefeed.discovery.offer import Room

LEAST_FILES = 500
_LEAST_BYTES = 128 * 1024**2
_LARGEST_SCALE = 1024
_SHORTEST_TARGET_SECONDS = 5


class Share:
    def __init__(self, interval_seconds: float) -> None:
        self._target_seconds = max(interval_seconds, _SHORTEST_TARGET_SECONDS)
        self._scale = 1
        self._last: Room | None = None

    def of(self, room: Room) -> Room:
        self._last = room.part(LEAST_FILES * self._scale, _LEAST_BYTES * self._scale)
        return self._last

    def adjust(self, batch_seconds: float) -> None:
        """What fits the interval depends on the cluster, so it is found by trying."""
        if batch_seconds > self._target_seconds:
            self._scale = max(self._scale // 2, 1)
        elif batch_seconds < self._target_seconds / 2 and self._last and self._last.is_full:
            self._scale = min(self._scale * 2, _LARGEST_SCALE)
