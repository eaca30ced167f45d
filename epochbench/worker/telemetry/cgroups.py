"""The limits that control groups set on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    """The tightest CPU quota, in whole cores."""
    found = _read(root, membership, ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = (quota / period for quota, period in found)
    return min((max(1, math.floor(quota)) for quota in quotas if quota > 0), default=None)


def memory_bytes(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    found = _read(root, membership, ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in found), default=None)


def _read(root: Path, membership: Path, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each group that the process is in or below."""
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (relative, *relative.parents)):
            for names in (v2, v1):
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield [int(n) for name in names for n in (folder / name).read_text().split()]
