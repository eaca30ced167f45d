"""The limits that control groups set on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# A limit, the usage that it applies to, and the prefix of memory.stat's sums over subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # above it, v2 slows a group to a standstill
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_RECLAIMABLE = "active_file", "inactive_file", "slab_reclaimable"
_NO_LIMIT = 2**62  # v1 writes nearly 2**63


def cores(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    """The tightest CPU quota, in whole cores."""
    found = _read(root, membership, ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = (quota / period for quota, period in found)
    return min((max(1, math.floor(quota)) for quota in quotas if quota > 0), default=None)


def memory_bytes(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int | None:
    found = _read(root, membership, ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in found), default=None)


def memory_groups(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> list[Path]:
    """The folders of the groups that limit the process's memory."""
    folders = _folders(root, membership)
    return [one for one in folders if any(free < _NO_LIMIT for free in free_memory_bytes([one]))]


def free_memory_bytes(groups: list[Path]) -> Iterator[int]:
    """What is left under each limit. Cached files count as free, as the kernel can drop them."""
    for folder in groups:
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or "max"
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(prefix + name, 0)) for name in _RECLAIMABLE)
                # In v1 this shows the limit of a parent that a container cannot see.
                limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
                yield limit - usage + cached


def _read(root: Path, membership: Path, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each group that has them."""
    for folder in _folders(root, membership):
        for names in (v2, v1):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield [int(n) for name in names for n in (folder / name).read_text().split()]


def _folders(root: Path, membership: Path) -> Iterator[Path]:
    """Of each group that the process is in or below."""
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for part in (relative, *relative.parents):
            yield root / controllers / part
