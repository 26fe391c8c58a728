"""The sizes by which small files are merged."""

_MB = 1024**2
_STEPS = (1 * _MB, 16 * _MB)


def size_tiers(target_bytes: int) -> list[int]:
    """Files are merged with those of their own tier first, or each new crumb would have the whole
    of a nearly full file written again."""
    nearly_full = target_bytes * 3 // 4
    return [*(step for step in _STEPS if step < nearly_full), nearly_full]
