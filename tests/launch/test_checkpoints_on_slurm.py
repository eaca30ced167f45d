"""Checkpoints and storage across the nodes of the test cluster."""

import re

import pytest
from support.resuming import STATEFUL
from support.scripts import FOLDER

pytestmark = pytest.mark.slurm
slow = pytest.mark.slow

CHECKPOINTS = "pytest", "bench/test_checkpoints.py", "--device=cpu", "--topology=2x1"
STORAGE = "pytest", "bench/test_storage.py", "--device=cpu", "--storage-size=8MiB"


def on_nodes(count):
    return "srun", f"-N{count}", "--ntasks-per-node=1"


def with_own_disk_on_node2(folder):
    """There the folder is another file system."""
    mount = f'mount -t tmpfs tmpfs {folder} && exec "$@"'
    code = f'[ "$(hostname)" != node2 ] || exec unshare -m sh -c \'{mount}\' sh "$@"; exec "$@"'
    return "sh", "-c", code, "sh"


@pytest.mark.parametrize(
    "strategies",
    ["fsdp", pytest.param("ddp,hsdp,deepspeed_zero1,deepspeed_zero2,deepspeed_zero3", marks=slow)],
)
def test_an_engine_resumes_across_two_nodes(cluster, strategies):
    options = f"--model={cluster.model('stateful', STATEFUL)}", f"--strategy={strategies}"
    run = cluster.run(*on_nodes(2), *CHECKPOINTS, *options, "--require-verified")
    assert run.returncode == 0
    assert re.search(r"2x1\S* +verified .* yes \(1x1\)", run.stdout)


@slow
def test_a_script_resumes_across_two_nodes(cluster):
    scripts = [f"--script={FOLDER}/resuming.py {how}" for how in ("often", "no-optimizer")]
    run = cluster.run(*on_nodes(2), *CHECKPOINTS, *scripts)
    assert "1 failed, 1 passed" in run.stdout
    assert "wrong: the resume lost the optimizer's state (it is empty)" in run.stdout


@slow
def test_a_folder_that_the_nodes_do_not_share_is_refused(cluster):
    (disk := cluster.path / "disk").mkdir()
    options = "--model=net.py", "--strategy=ddp", f"--checkpoint-dir={disk}"
    run = cluster.run(*on_nodes(2), *with_own_disk_on_node2(disk), *CHECKPOINTS, *options)
    assert f"node2 does not share {disk} with the node that runs pytest" in run.stdout
    assert run.returncode
    assert not list(disk.iterdir())


SLOW_DISK = """
import os, socket, time
if socket.gethostname() == "node2":
    sync = os.fsync
    os.fsync = lambda fd: time.sleep(5) or sync(fd)
"""


@slow
def test_the_node_with_slow_storage_is_named(cluster):
    """The delay in `fsync` stands in for a slow disk."""
    (site := cluster.path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SLOW_DISK)
    path = f"{site}:{cluster.env['PYTHONPATH']}"
    options = "--storage-tolerance=900", "--benchmark-save=storage"
    run = cluster.run(*on_nodes(2), *STORAGE, *options, PYTHONPATH=path)
    assert "1 failed, 2 passed" in run.stdout
    saved = cluster.saved("storage")
    slow_node = saved["storage-cpu-node2"]
    assert "the slowdown of node2's storage" in slow_node["reason"]
    assert len(slow_node["rounds"]) == 2
    assert slow_node["with_all_nodes"]["read_gb_per_second"] > 0
    assert saved["all-storage"]["write_gb_per_second"] < 2 * 8 * 2**20 / 5 / 1e9
