"""A real memory cgroup, inside the one that the tests run in."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.project import wait_until

ROOT = Path("/sys/fs/cgroup")


class MemoryCgroup:
    def __init__(self, folder, is_v1):
        self.folder, self._is_v1 = folder, is_v1
        # For a model's file. Only ranks join, as only they are told the world's size.
        self.joining_code = f"if WORLD > 1: Path('{folder}/cgroup.procs').write_text('0')\n"

    def limit(self, mib):
        name = "memory.limit_in_bytes" if self._is_v1 else "memory.max"
        (self.folder / name).write_text(str(mib * 2**20))

    @property
    def kills(self):
        name = "memory.oom_control" if self._is_v1 else "memory.events"
        return int(re.search(r"oom_kill (\d+)", (self.folder / name).read_text())[1])


@contextmanager
def memory_cgroup():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    is_v1 = "memory" in groups
    own = f"memory{groups['memory']}" if is_v1 else groups[""].lstrip("/")
    folder = ROOT / own / f"epochbench-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")
    try:
        if not (folder / "memory.stat").exists():
            pytest.skip("needs the memory controller in a new cgroup")
        yield MemoryCgroup(folder, is_v1)
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
