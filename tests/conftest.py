"""The fixtures that all tests share.

The folders mirror the package, and the tests that cover it as a whole are at the top.

- Most tests fork their agent from one process that has the libraries imported (warm_agents.py). The
  main job, most scripts, Slurm and the GPU tests start as a user's run does. A forked rank fails if
  it unpickles anything but a checkpoint's own files and signed messages.
- verdicts/ holds wrong and correct runs. The tests take a quick part, and all with --all-verdicts.
- stored/ holds a run in each stored format, and released/ a user's folder from each release. Every
  later release must open them whole. stored_with_secrets/ has made-up secrets in its command.
- Besides the GPU, there are stand-ins for RAPL, for a kernel without user namespaces or Landlock,
  and for CUDA's and cuDNN's failures.

EPOCHBENCH_REFERENCE_DATA names a folder of published data. EPOCHBENCH_MPI names one that holds
conda-forge's openmpi, mpich and impi_rt, as environments of those names.
"""

import fcntl
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import warm_agents
from hypothesis import settings
from support.belongings import Belongings
from support.lab import SlurmProject, running_lab
from support.machine import HAS_SLURM, ROOT
from support.project import Project, python_path, wait_until
from support.rig import Rig

from epochbench.launch import startup

# Without bytecode, each of the many pytest processes that tests start would compile its plugins.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption("--require-all", action="store_true", help="fail without Slurm or Horovod")
    parser.addoption("--all-verdicts", action="store_true", help="and not only the quick ones")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("verdicts"):
        runs = [r for r in mark.args[0] if r.quick or metafunc.config.getoption("all_verdicts")]
        metafunc.parametrize("run", runs, ids=str)


def pytest_configure(config):
    config.addinivalue_line("markers", "verdicts(runs): gives `run` from tests/verdicts/runs.py")
    config.addinivalue_line("markers", "slow: spends most of its time on imports or real data")
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slurm: starts a Slurm cluster on this machine")
    config.addinivalue_line("markers", "alone: no other Slurm test may load the cores meanwhile")
    if config.getoption("require_all") and not (HAS_SLURM and find_spec("horovod")):
        raise pytest.UsageError("--require-all needs root, Slurm and Horovod")


def pytest_collection_modifyitems(items):
    """The longest files first, so that xdist's workers finish together."""
    longest = "failures", "verdicts", "strategies", "assertions", "main_job", "language_models"
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


@pytest.fixture(autouse=True)
def turn_at_the_cores(request, tmp_path_factory):
    if not request.node.get_closest_marker("slurm"):
        yield
        return
    is_alone = request.node.get_closest_marker("alone")
    folder = tmp_path_factory.getbasetemp().parent  # xdist's workers share it
    with (folder / "queue.lock").open("w") as queue, (folder / "cores.lock").open("w") as cores:
        fcntl.flock(queue, fcntl.LOCK_EX)  # so that no later test overtakes one that waits
        fcntl.flock(cores, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path, warm):
    return Project(tmp_path / "project", warm)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory, warm):
    return Project(tmp_path_factory.mktemp("project"), warm)


@pytest.fixture
def cold_project(tmp_path):
    """Its agent is a new interpreter, and so reads the environment as it imports."""
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    """The environment in which a project's runs get their agent from warm_agents.py."""
    path = str(tmp_path_factory.mktemp("warm") / "socket")
    importable = python_path(ROOT, ROOT / "tests")
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", ROOT / "tests/warm_agents.py", str(listener.fileno())]
        server = subprocess.Popen(
            command, pass_fds=[listener.fileno()], env=os.environ | {"PYTHONPATH": importable}
        )
    yield {
        "WARM_AGENTS": path,
        "PYTEST_PLUGINS": "warm_agents",
        "PYTHONPATH": importable,
    }
    server.kill()
    server.wait()


@contextmanager
def warm_rig(folder, warm):
    with patch.object(startup, "_local", partial(warm_agents.call, warm["WARM_AGENTS"])):
        rig = Rig(folder, "cpu")
    with closing(rig):
        yield rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory, warm):
    with warm_rig(tmp_path_factory.mktemp("rig"), warm) as rig:
        yield rig


@pytest.fixture
def own_rig(tmp_path, warm):
    with warm_rig(tmp_path, warm) as rig:
        yield rig


@pytest.fixture(scope="session")
def lab():
    with running_lab() as folder:
        yield folder


@pytest.fixture
def cluster(lab, tmp_path):
    project = SlurmProject(tmp_path / "project")
    project.env["SLURM_LAB_DIR"] = lab
    del project.env["CUDA_VISIBLE_DEVICES"]
    project.model("net")
    yield project
    try:
        wait_until(lambda: not project.processes(), seconds=30)
    finally:
        project.run("scancel", "--me")


@pytest.fixture
def belongings():
    """Fills a project's folder with a user's files."""
    made = []
    yield lambda project: made.append(Belongings(project)) or made[-1]
    for one in made:
        one.staged.unlink(missing_ok=True)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)
