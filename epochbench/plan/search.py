"""Finds the largest size that fits, in few tries."""

from collections.abc import Callable

_RESOLUTION = 64  # to one part in this many: a process's peak memory varies by as much


def largest(fits: Callable[[int], bool], *, start: int, most: int) -> int | None:
    """Doubles or halves from `start`, and then bisects. None if not even 1 fits."""
    good, bad, size = 0, most + 1, min(start, most)
    while True:
        good, bad = (size, bad) if fits(size) else (good, size)
        if (bad <= most and bad - good <= max(1, good // _RESOLUTION)) or good == most:
            return good or None
        size = min(2 * good, most) if bad > most else (good + bad) // 2


def a_little_less(size: int) -> int:
    return size - max(1, 2 * size // _RESOLUTION)
