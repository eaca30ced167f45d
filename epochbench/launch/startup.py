"""Brings up one agent for this machine, for each of a launcher's tasks, or for each node."""

import os
import shlex
import signal
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import epochbench
from epochbench.errors import InputError
from epochbench.launch import binding, slurm
from epochbench.launch.agent import main as agent
from epochbench.launch.job import Job, of_launcher, refuse_unknown_launcher
from epochbench.launch.network import LOOPBACK
from epochbench.launch.rendezvous import Reception
from epochbench.launch.slurm import steps as slurm_steps

_EXIT_SECONDS = 10
_WRAPPER = "EPOCHBENCH_WRAPPER"


@dataclass(frozen=True)
class Agents:
    connections: list[socket.socket]
    processes: list[subprocess.Popen[bytes]]  # the local agent, or each srun that started some
    hosts: list[str]
    absent: dict[str, str] = field(default_factory=dict)  # the nodes that lack an agent, and why

    def dismiss(self, *, patiently: bool = True) -> None:
        for connection in self.connections:
            connection.close()
        for process in self.processes:
            process.send_signal(signal.SIGCONT)  # so that a stopped agent ends its ranks too
            try:
                process.wait(_EXIT_SECONDS if patiently else 2)
            except subprocess.TimeoutExpired:
                process.terminate()  # srun passes this on to its tasks as SIGKILL
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                process.kill()


def current_job() -> Job | None:
    """mpirun and torchrun come first, as they may run inside a Slurm job."""
    job = of_launcher(os.environ)
    if not job:
        refuse_unknown_launcher(os.environ)
    return job or slurm.current_job()


def follow_unless_leader(job: Job | None, shared: Path) -> None:
    """Under a launcher, unbind every task, and replace all but the first with an agent."""
    binding.take_launchers_cores()
    if job and job.task > 0:
        if job.role == "shell":  # under --pty, the first task cannot count on us and starts its own
            os._exit(0)
        command = agent.command("--join", str(_step_invitation(job, shared)), str(job.task))
        os.execve(command[0], command, _agent_environment(binding.with_own_gpus(os.environ)))


def release_fellow_tasks(job: Job, shared: Path) -> None:
    """Let the other tasks go, when the leader ends without ever having needed them."""
    if job.tasks > 1:
        for connection in _reception_for_step(job, shared).wait_for(job.tasks - 1):
            connection.close()


def start(job: Job | None, shared: Path) -> Agents:
    wrapper = _wrapper()
    if job and job.role != "task" and (wrapper or job.role == "shell" or job.nodes > 1):
        return _through_srun(job, shared, wrapper)
    if wrapper:
        if job:
            release_fellow_tasks(job, shared)
        raise InputError(
            f"{_WRAPPER} wraps the tasks that epochbench starts with srun, and here it starts "
            "none. Unset it, and put the wrapper before this command."
        )
    return _with_fellow_tasks(job, shared) if job and job.tasks > 1 else _local()


def restart(old: Agents, lost: Collection[int], job: Job | None, shared: Path) -> Agents:
    """In the same order as before."""
    if not (job and job.tasks > 1):
        old.dismiss(patiently=False)
        return start(job, shared)
    if any(lost):  # the first is this process's own child
        raise InputError(f"only {job.launcher} can start its task again.")
    Agents([], old.processes, []).dismiss(patiently=False)
    local = _local()
    return Agents(local.connections + old.connections[1:], local.processes, old.hosts)


def _wrapper() -> list[str]:
    try:
        return shlex.split(os.environ.get(_WRAPPER, ""))
    except ValueError as error:
        raise InputError(f"{_WRAPPER} is not a command: {error}.") from None


def _local() -> Agents:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            agent.command("--fd", str(theirs.fileno())),
            env=_agent_environment(os.environ),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Agents([ours], [process], [slurm.own_node()])


def _with_fellow_tasks(job: Job, shared: Path) -> Agents:
    reception = _reception_for_step(job, shared)
    local = _local()
    others = reception.wait_for(job.tasks - 1)
    hosts = local.hosts + [reception.nodes[connection] for connection in others]
    absent = _absent(job, hosts, job.tasks, "")
    return Agents(local.connections + others, local.processes, hosts, absent)


def _through_srun(job: Job, shared: Path, wrapper: list[str]) -> Agents:
    file = shared / f".join-{job.id}-{uuid.uuid4().hex}"
    reception = Reception(file, LOOPBACK if job.nodes == 1 and job.on_a_node else None)
    sruns, first = [], 0
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        try:
            for step in slurm_steps.one_task_a_node(job, slurm.gpus_by_node(job)):
                srun = subprocess.Popen(
                    [*step.srun, *wrapper, *agent.command("--join-step", str(file), str(first))],
                    env=_agent_environment(slurm_steps.environment()),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                sruns.append(srun)
                first += step.nodes
        except OSError as error:
            reception.wait_for(0)
            raise InputError(
                f"this is Slurm job {job.id}, but srun cannot be run: {error.strerror}. In a "
                "container, start pytest with srun from outside it."
            ) from error

        def printed() -> str:
            output.seek(0)
            return output.read()

        def ended() -> int:
            is_over = any(srun.poll() is not None for srun in sruns)
            return job.nodes if is_over else slurm.ended_tasks(printed())

        connections = reception.wait_for(job.nodes, ended)
        hosts = [reception.nodes[connection] for connection in connections]
        return Agents(connections, sruns, hosts, _absent(job, hosts, job.nodes, printed()))


def _absent(job: Job, joined: list[str], expected: int, output: str) -> dict[str, str]:
    if len(joined) == expected:
        return {}
    named = slurm.node_names(job) if job.launcher == "Slurm" else []
    nodes = [node for node in named if node not in joined] or ["some node"]
    needs = "Every node needs the same Python environment and a shared --results-dir."
    advice = f"{needs} {job.join_advice}".strip()
    return {
        node: f"the agent on {node} never joined ({len(joined)} of {expected} did). "
        f"{advice}\n{output}".strip()
        for node in nodes
    }


def _reception_for_step(job: Job, shared: Path) -> Reception:
    host = (job.first_host or socket.gethostname()) if job.nodes > 1 else LOOPBACK
    return Reception(_step_invitation(job, shared), host)


def _step_invitation(job: Job, shared: Path) -> Path:
    return shared / f".join-{job.id}-{job.step}"


def _agent_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    env = binding.without_thread_binding(inherited)
    # Agents must import this very epochbench, also from a checkout that is not installed.
    home = Path(epochbench.__file__).parents[1]
    if (home / "pyproject.toml").exists():
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(home)]))
    return env
