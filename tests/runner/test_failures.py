"""A failure ends its own case and no other, and no failure loses a result."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest
import warm_agents
from support.marks import slow
from support.project import Saved, finish, wait_until
from support.user_files import HOLDS, on_rank_one, write_model

from epochbench.errors import CaseFailure
from epochbench.launch import startup
from epochbench.launch.launcher import Launcher
from epochbench.runner.nodes import Nodes

HOST = socket.gethostname()


FAILURES = {
    "raises": on_rank_one("raise ValueError('planted [bold]')"),
    "exits": on_rank_one("os._exit(3)"),
    "killed": on_rank_one("os.kill(os.getpid(), signal.SIGKILL)"),
    "segfaults": on_rank_one("import ctypes; ctypes.string_at(0)"),
    "allocates": on_rank_one("torch.empty(2**50)"),
    "hangs": on_rank_one("time.sleep(10**6)"),
    "stopped": on_rank_one("os.kill(os.getpid(), signal.SIGSTOP)"),
    "deadlocks": "def hook(step): time.sleep(10**6 * (RANK == 1))",
    "healthy": "",
}


def start_held(project, *arguments, before=()):
    (project.path / "hold").touch()
    models = f"{project.model('early')},{project.model('held', HOLDS)},{project.model('late')}"
    arguments = "--model", models, "--strategy", "ddp", "--benchmark-save=run", *arguments
    process = project.start(*before, "pytest", "bench", *arguments)
    wait_until(lambda: (project.path / "reached1").exists() or process.poll() is not None)
    assert process.poll() is None, finish(process).stdout
    return process, arguments


@pytest.fixture(scope="module")
def saved(shared_project):
    models = ",".join(shared_project.model(name, extra) for name, extra in FAILURES.items())
    options = "--strategy", "ddp", "--hang-timeout", "4", "--benchmark-save=failures"
    assert shared_project.bench("--model", models, *options).returncode == 1
    return shared_project.saved("failures")


@pytest.mark.parametrize(
    ("name", "status", "evidence"),
    [
        ("raises", "crashed", r"ValueError: planted \[bold\]\nTraceback.*raises\.py.* in hook"),
        ("exits", "crashed", r"exited with code 3"),
        ("killed", "crashed", r"killed by signal 9"),
        ("segfaults", "crashed", r"killed by signal 11.*segfaults\.py.* in hook"),
        ("allocates", "oom", r"allocate.*allocates\.py"),
        ("hangs", "timeout", r"hangs\.py.* in hook"),
        ("deadlocks", "timeout", r"progress for [12]?\d s.*while checking"),
        ("stopped", "timeout", r"It gave no stack"),
    ],
)
def test_a_failure_names_its_rank_and_evidence(saved, name, status, evidence):
    entry = saved[f"{name}-ddp"]
    assert entry["status"] == status
    assert f"rank 1 on {HOST}" in entry["reason"]
    assert re.search(evidence, entry["reason"], re.DOTALL)


def test_the_next_case_runs_and_nothing_is_left(saved, shared_project):
    assert saved["healthy-ddp"]["status"] == "passed"
    assert shared_project.processes() == []
    assert not list(shared_project.path.glob("results/*/.scratch"))


def test_slow_steps_are_no_hang_but_the_case_timeout_is_a_hard_limit(project):
    """Also, a run in which nothing was measured is still saved."""
    slow = project.model("slow", "def hook(step): time.sleep(0.8 if step == 1 else 3)")
    limits = "--hang-timeout", "2", "--case-timeout", "8"
    project.bench("--model", slow, "--strategy", "single", *limits, "--benchmark-save=slow")
    saved = project.saved("slow")
    assert saved.benchmarks == []
    assert saved["slow-single"]["status"] == "timeout"
    assert "--case-timeout of 8 s" in saved["slow-single"]["reason"]


@pytest.fixture
def memory_cgroup():
    root = Path("/sys/fs/cgroup")
    v1 = (root / "memory/memory.limit_in_bytes").exists()
    own = re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    group = (root / "memory" / own[1] if v1 and own else root) / f"epochbench-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(2**30))
    except OSError:
        pytest.skip("needs the right to make a memory cgroup")
    else:
        yield group
    finally:
        with contextlib.suppress(OSError):
            group.rmdir()


def test_the_kernels_killer_is_an_oom(rig, tmp_path, memory_cgroup):
    join = f"Path('{memory_cgroup}/cgroup.procs').write_text(str(os.getpid()))"
    model = write_model(tmp_path, "hungry", on_rank_one(f"{join}; torch.ones(2**30)"))
    with pytest.raises(CaseFailure, match=r"oom: rank 1 on .* the kernel killed it"):
        rig.train(model)
    assert rig.train(write_model(tmp_path, "healthy")).verification.verdict == "verified"


@pytest.mark.parametrize("number", [slow(signal.SIGINT), signal.SIGTERM, slow(signal.SIGUSR2)])
def test_a_signal_saves_what_is_finished(project, number):
    process, _ = start_held(project)
    agent_of_held(project).send_signal(number)  # a scheduler signals every process
    process.send_signal(number)
    process.send_signal(number)
    run = finish(process)
    assert run.returncode == pytest.ExitCode.INTERRUPTED
    assert "--resume --benchmark-save=run" in run.stdout
    saved = project.saved("run")
    assert len(saved.benchmarks) == 3
    assert saved.json["epochbench"]["complete"] is False
    assert [entry["model"] for entry in saved.unmeasured] == ["held", "late", "late"]
    assert project.processes() == []


def test_after_sigkill_the_run_is_saved_no_rank_lives_and_resume_runs_the_rest(project):
    process, arguments = start_held(project, "--benchmark-json=copy.json")
    listening = [
        connection.laddr.ip
        for member in project.processes()
        for connection in member.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    assert "still running" in project.bench(*arguments, "--resume", "-k", "early").stdout

    process.kill()
    finish(process)
    wait_until(lambda: not project.processes(), seconds=20)
    partial = project.saved("run")
    assert (len(partial.benchmarks), partial.json["epochbench"]["complete"]) == (3, False)
    assert [entry["model"] for entry in partial.unmeasured] == ["held", "late", "late"]
    assert Saved(project.path / "copy.json").json == partial.json
    (project.path / "hold").unlink()
    stamps = {
        path: path.stat().st_mtime_ns for path in project.path.glob("results/run/*/result.json")
    }

    refused = project.bench(*arguments, "--resume", "--threads", "99")
    assert refused.returncode == pytest.ExitCode.USAGE_ERROR
    assert "was measured with different hardware" in refused.stdout

    assert project.bench(*arguments, "--resume").returncode == 0
    saved = project.saved("run")
    assert (len(saved.benchmarks), saved.unmeasured) == (6, [])
    assert saved["held-ddp"]["speedup"] > 0
    touched = {path.parent.name for path, at in stamps.items() if path.stat().st_mtime_ns != at}
    assert (len(stamps), touched) == (3, set())


def agent_of_held(project):
    return psutil.Process(int(wait_until((project.path / "reached1").read_text))).parent()


def test_a_lost_agent_is_started_again_and_costs_only_its_case(project):
    process, arguments = start_held(project)
    agent_of_held(project).kill()
    run = finish(process)
    assert run.returncode == 1
    assert "It was started again" in run.stdout
    assert "--resume --benchmark-save=run" in run.stdout
    saved = project.saved("run")
    assert (len(saved.benchmarks), saved.json["epochbench"]["complete"]) == (5, False)
    assert f"the agent on {HOST} was lost" in saved["held-ddp"]["reason"]
    assert project.processes() == []

    (project.path / "hold").unlink()
    assert "Resumed with 5 of 6" in project.bench(*arguments, "--resume").stdout
    assert project.saved("run").json["epochbench"]["complete"]


def test_a_stopped_agent_does_not_outlive_a_killed_pytest(cold_project):
    process, _ = start_held(cold_project, "-k", "held")
    agent_of_held(cold_project).suspend()
    process.kill()
    finish(process)
    wait_until(lambda: not cold_project.processes(), seconds=20)


@pytest.mark.slow
def test_with_a_full_results_folder_a_run_is_saved_once(project, small_disk):
    process, arguments = start_held(project, f"--results-dir={small_disk}")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**21))
    (project.path / "hold").unlink()
    output = finish(process).stdout
    assert ("Saved as" in output, "was not saved" in output) == (True, False)
    assert not project.saved("run").json["epochbench"]["complete"]

    (small_disk / "filler").unlink()
    assert project.bench(*arguments, "--resume").returncode == 0
    assert len(project.saved("run").benchmarks) == 6


def test_a_full_disk_is_named_and_damages_no_earlier_file(project, small_disk):
    where = f"--results-dir={small_disk}/results", f"--benchmark-storage={small_disk}/saved"
    process, _ = start_held(project, *where)
    before = {path: path.read_bytes() for path in small_disk.rglob("*.json")}
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**21))
    (project.path / "hold").unlink()
    run = finish(process)
    assert run.returncode != 0
    assert re.search(r"cannot write .*result\.json: No space left on device", run.stdout)
    assert re.search(r"the run was not saved: cannot write .*No space left", run.stdout)
    assert "Traceback" not in run.stdout
    assert {path: path.read_bytes() for path in small_disk.rglob("*.json")} == before
    assert len(before) == 5  # run.json, three results, and the run as saved after the third
    assert "Saved as" not in run.stdout


@pytest.mark.slow
def test_a_fork_that_cannot_use_cuda_leads_to_cold_starts_that_train_the_same(own_rig, tmp_path):
    rig = own_rig
    note = f"import shutil; shutil.copyfile('/proc/self/cmdline', '{tmp_path}/command')"
    model = write_model(tmp_path, "net", note)
    runner = rig.runner(model, "single")
    forked = runner.train()
    assert "agent.child" not in (tmp_path / "command").read_text()

    rig.nodes.import_ahead(["stand_ins.spoils_cuda"])
    nodes = Nodes(rig.nodes.launcher, None)
    assert "every rank was started cold" in nodes.notes[0]
    assert nodes.devices == ["cpu"]
    assert runner.train().final_loss == forked.final_loss
    assert "agent.child" in (tmp_path / "command").read_text()


def test_a_node_that_goes_silent_is_lost_and_hangs_nothing(project):
    """A stopped agent keeps its connection open, as a node that has lost power does."""
    process, _ = start_held(project, "--hang-timeout=5", "-k", "held")
    agent_of_held(project).suspend()
    assert finish(process).returncode == 1
    assert "was lost: it did not answer" in project.saved("run")["held-ddp"]["reason"]
    wait_until(lambda: not project.processes(), seconds=20)


@pytest.mark.usefixtures("in_empty_folder")
def test_the_tasks_of_a_node_take_turns_at_a_gpu_in_exclusive_mode(warm, tmp_path, monkeypatch):
    tasks = [warm_agents.call(warm["WARM_AGENTS"]) for _ in range(3)]
    agents = startup.Agents([task.connections[0] for task in tasks], tasks[0].processes, [HOST] * 3)
    monkeypatch.setattr(startup, "start", lambda *_: agents)
    with contextlib.closing(Launcher(None, tmp_path, hang_seconds=60)) as launcher:
        launcher.import_ahead(["stand_ins.exclusive_gpu"], {})
        agents = Nodes(launcher, None).allocation.agents.values()
    assert ([node.gpu_problem for node in agents], launcher.cold) == ([None] * 3, False)


def test_pytests_process_gets_its_signal_handlers_back(project):
    script = f"""
import signal, pytest
def mine(*_): pass
for number in (signal.SIGINT, signal.SIGTERM): signal.signal(number, mine)
assert pytest.main(["bench", "--model={project.model("net")}", "--strategy=single"]) == 0
print(signal.getsignal(signal.SIGINT) is mine, signal.getsignal(signal.SIGTERM) is mine)
"""
    run = project.run("python", "-c", script)
    assert run.stdout.splitlines()[-1] == "True True"
