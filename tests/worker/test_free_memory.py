"""What the machine, its cgroups and Slurm leave a job."""

import os
import subprocess
import sys

import psutil
import pytest

from epochbench.files import MIB
from epochbench.worker.telemetry import cgroups
from epochbench.worker.telemetry.free_memory import FreeMemory

V1 = {"memory/job/memory.limit_in_bytes": 900, "memory/job/memory.usage_in_bytes": 500}
V2 = {"job/memory.max": 900, "job/memory.high": "max", "job/memory.current": 500}
V2_STEP = {"job/step/memory.max": 600, "job/step/memory.current": 100, "job/step/memory.stat": ""}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (V1 | {"memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 30"}, 430),
        (V1 | {"memory/job/memory.stat": "hierarchical_memory_limit 700"}, 200),
        (V2 | {"job/memory.stat": "active_file 10\ninactive_file 20\nshmem 300"}, 430),
        (V2 | {"job/memory.stat": "", "job/memory.high": 600}, 100),
        (V2 | {"job/memory.stat": ""} | V2_STEP, 400),  # other steps fill the job's group
        ({"job/memory.max": "max", "job/memory.current": 5, "job/memory.stat": ""}, None),
    ],
)
def test_what_a_cgroup_has_left(tmp_path, files, free):
    for name, content in (files | {"membership": "4:memory:/job\n0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    groups = cgroups.memory_groups(tmp_path, tmp_path / "membership")
    assert min(cgroups.free_memory_bytes(groups), default=None) == free


def test_slurms_grant_is_shared_with_the_jobs_other_processes(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", f"test{os.getpid()}")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    command = [sys.executable, "-c", "held = b'x' * 2**25; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        free, used = FreeMemory().read_bytes(), psutil.Process(other.pid).memory_info().rss
        other.communicate(b"\n")
    assert used > 32 * MIB
    assert free == pytest.approx(100 * MIB - used, abs=MIB)
