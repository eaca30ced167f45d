"""epochbench under real MPI launchers, on the test cluster. support/mpi.py says what is real."""

import os
import re
import shlex
import signal
from contextlib import suppress

import psutil
import pytest
from support import mpi
from support.lab import LAB
from support.project import finish, wait_until
from support.user_files import HOLDS

from epochbench.worker.telemetry import cgroups

pytestmark = pytest.mark.slurm

BOTH = ["node1", "node2"]
BENCH = "pytest", "bench", "--model=net.py", "--device=cpu", "--strategy=ddp", "--min-speedup=0"
CORES = len(os.sched_getaffinity(0))

# Each task writes its job's id, and lives until the tasks of both jobs have.
WRITES_ITS_ID = """
import os, time
from pathlib import Path
from epochbench.launch import startup

job = startup.current_job()
Path(f"id-{job.task}-{time.time_ns()}").write_text(job.id)
deadline = time.monotonic() + 60
while len(list(Path().glob("id-*"))) < 4 and time.monotonic() < deadline:
    time.sleep(0.1)
os.write(1, f"id={job.id} nodes={job.nodes};".encode())
"""


def assert_one_run_on_both_nodes(cluster, output, launcher):
    assert output.count("test session starts") == 1
    assert "This run uses" not in output
    assert "\033[K" not in output, "the live line of progress is drawn into the job's log"
    saved = cluster.saved("run")
    assert (saved["net-ddp"]["hosts"], saved["net-ddp"]["verification"]) == (BOTH, "verified")
    machine = saved.json["machine_info"]
    assert machine["launcher"] == launcher
    cores = min(CORES, cgroups.cores() or CORES)
    assert [node["cores"] for node in machine["nodes"]] == [cores, cores]


@pytest.mark.parametrize("launcher", mpi.LAUNCHERS)
def test_the_documented_command_uses_every_node_and_core_of_a_pbs_job(cluster, launcher):
    """Open MPI binds each task to one core. So would OpenMP, as torch is imported."""
    command = *BENCH, "--topology=2x1", "--benchmark-save=run"
    run = finish(mpi.start(cluster, launcher, mpi.pbs(cluster), *command, OMP_PROC_BIND="true"))
    assert run.returncode == 0
    assert_one_run_on_both_nodes(cluster, run.stdout, "mpirun")


@pytest.mark.parametrize("launcher", mpi.LAUNCHERS)
def test_two_jobs_of_one_size_have_two_ids(cluster, launcher):
    """Nothing of the scheduler's tells them apart."""
    (cluster.path / "ids.py").write_text(WRITES_ITS_ID)
    jobs = [mpi.start(cluster, launcher, mpi.lsf(), "python", "ids.py") for _ in range(2)]
    first, second = (re.findall(r"id=([0-9a-f]{16}) nodes=2;", finish(job).stdout) for job in jobs)
    assert (first, second) == ([first[0]] * 2, [second[0]] * 2)
    assert first != second


@pytest.mark.parametrize(
    ("launcher", "launch"),
    [
        ("Intel MPI", "mpirun --map-by ppr:1:node --bind-to none"),
        ("MPICH", "mpiexec -n 2 -ppn 1 -bind-to core"),
        ("Open MPI 5", "mpirun -n 1 -x PATH"),
    ],
)
def test_a_task_that_was_pinned_gets_its_nodes_cores_back(cluster, launcher, launch):
    (cluster.path / "cores.py").write_text(
        "import os; from epochbench.launch import binding\n"
        "before = len(os.sched_getaffinity(0)); binding.take_launchers_cores()\n"
        "os.write(1, f'cores={before},{len(os.sched_getaffinity(0))};'.encode())"
    )
    through_a_shell = "sh", "-c", "python cores.py; true"
    run = finish(mpi.start(cluster, launcher, mpi.lsf(), *through_a_shell, launch=launch))
    counts = re.findall(r"cores=(\d+),(\d+);", run.stdout)
    assert {int(after) for _, after in counts} == {CORES}
    if all(before == after for before, after in counts):
        pytest.skip("this machine has too few cores for the launcher to pin a task")


@pytest.mark.parametrize("launcher", ["Open MPI 5", "Intel MPI"])
def test_a_job_that_its_scheduler_ends_leaves_its_saved_run(cluster, launcher):
    (cluster.path / "hold").touch()
    models = f"--model=net.py,{cluster.model('held', HOLDS)}"
    command = *BENCH, models, "--topology=2x1", "--benchmark-save=run"
    job = mpi.start(cluster, launcher, mpi.lsf(), *command)
    wait_until((cluster.path / "reached1").exists)
    if launcher == "Open MPI 5":
        job.send_signal(signal.SIGTERM)  # it follows that with SIGKILL almost at once
    else:
        for process in cluster.processes():  # as LSF does at the time limit
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR2)
    assert finish(job).returncode != 0
    saved = cluster.saved("run")
    assert (saved["net-ddp"]["status"], saved["net-ddp"]["hosts"]) == ("passed", BOTH)
    assert not saved.json["epochbench"]["complete"]


def test_tasks_of_pals_make_one_run_without_being_told_their_number(cluster):
    """A shell stands in for PALS. It binds each task to one core, as PALS does."""
    tasks, core = [], min(os.sched_getaffinity(0))
    for rank, host in enumerate(BOTH):
        pals = f"PALS_APID=f3a1 PALS_RANKID={rank} PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1"
        command = shlex.join([*BENCH, "--topology=2x1", "--benchmark-save=run"])
        pbs = mpi.pbs(cluster) | ({"PBS_NODEFILE": "on-the-first-node-only"} if rank else {})
        line = f"{pals} taskset -c {core} {command}; exit $?"
        tasks.append(cluster.start(LAB, "on", host, line, **pbs))
    runs = list(map(finish, tasks))
    assert [run.returncode for run in runs] == [0, 0]
    assert_one_run_on_both_nodes(cluster, "".join(run.stdout for run in runs), "PALS")


def test_mpirun_inside_a_slurm_job_is_the_launcher_and_must_cover_its_nodes(cluster):
    mpiexec = mpi.folder_of("MPICH") / "mpiexec", "-iface", "br0", "-n", "2", "-ppn", "2"
    run = cluster.run("salloc", "-N2", *mpiexec, "epochbench", "doctor", "--device=cpu")
    assert run.returncode != 0
    assert run.stdout.count("This run uses 1 of the 2 nodes that Slurm granted") == 1
    assert "all-reduce over gloo at 1x2 gave the right sum" in run.stdout


def test_the_step_that_a_heterogeneous_job_is_told_to_start_covers_it(cluster):
    job = "salloc", "-N1", "-w", "node1", ":", "-N1", "-w", "node2"
    doctor = "epochbench doctor --device=cpu"
    run = cluster.run(*job, "sh", "-c", f"{doctor}; srun --het-group=0-1 {doctor}")
    (failure,) = re.findall("FAIL.*", run.stdout)
    assert re.search("1 of the 2 nodes .* srun --het-group=0-1", failure)
    assert "all-reduce over gloo at 2x2 gave the right sum" in run.stdout


def test_the_pals_file_that_slurm_writes_is_read_and_srun_stays_the_launcher(cluster):
    (cluster.path / "read.py").write_text(
        "import os; from pathlib import Path; from epochbench.launch import pals, startup\n"
        "tasks = pals.tasks_in_apinfo(Path(os.environ['PALS_APINFO']))\n"
        "os.environ['PALS_LOCAL_SIZE'] = '1'\n"
        "os.write(1, f'{tasks} {startup.current_job().launcher}\\n'.encode())"
    )
    run = cluster.run("srun", "-N2", "-n3", "--mpi=cray_shasta", "python", "read.py")
    assert run.stdout.splitlines().count("3 Slurm") == 3
