"""Finds the largest size that fits, in few tries."""

from collections.abc import Callable

_RESOLUTION = 64  # to one part in this many: a process's peak memory varies by as much


def largest(
    fits: Callable[[int], bool], *, start: int, most: int, is_near: bool = False
) -> int | None:
    """Strides out from `start` until the limit is passed, and bisects. None if not even 1 fits.

    Strides double or halve. If the limit `is_near`, the first few are shorter.
    """
    good, bad, size = 0, most + 1, min(start, most)
    share = 1 / _RESOLUTION if is_near else 1
    while True:
        good, bad = (size, bad) if fits(size) else (good, size)
        if (bad <= most and bad - good <= max(1, good // _RESOLUTION)) or good == most:
            return good or None
        if bad > most:
            size = min(good + max(1, int(good * share)), most)
        elif not good:
            size = bad - max(1, int(bad * share / (1 + share)))
        else:
            size = (good + bad) // 2
        share = min(1, 4 * share)


def a_little_less(size: int) -> int:
    return size - max(1, 2 * size // _RESOLUTION)
