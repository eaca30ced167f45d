"""The run's nodes: finds out what they have, and turns placements on them into jobs."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from epochbench import tasks
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.launcher import Launcher
from epochbench.launch.messages import Listening, Task
from epochbench.launch.network import LOOPBACK
from epochbench.launch.watch import Job
from epochbench.plan.allocation import Allocation, NoRoom, Placement
from epochbench.plan.hardware import GPU_IS_HELD, NodeInfo
from epochbench.plan.layout import RankInfo
from epochbench.plan.settings import Device
from epochbench.plan.topology import Topology
from epochbench.record import Record
from epochbench.runner import unused

R = TypeVar("R", bound=Record)

FIRST_LIBRARIES = "epochbench.worker.node_info", "epochbench.worker.health.collectives"


def environment_for(device: Device | None) -> dict[str, str]:
    variables = {"HF_HUB_OFFLINE": "1"}  # a compute node would wait for the network in vain
    if device:
        variables["DS_ACCELERATOR"] = device
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


class Nodes:
    """The nodes that answer. `launcher.absent` has the others."""

    def __init__(self, launcher: Launcher, asked: Sequence[Device] | None) -> None:
        self.launcher = launcher
        self.notes: list[str] = []
        self._asked = asked
        self.import_ahead(FIRST_LIBRARIES)
        infos = self._inspect(gpus=asked is None or "cuda" in asked)
        launcher.cluster.hosts |= {agent: info.host for agent, info in infos.items()}
        self.allocation = Allocation(infos, launcher.job.tasks_per_node if launcher.job else 1)
        if not infos:
            launcher.require_all()
        self.warnings = list(unused.warnings(launcher, self.allocation))
        self.notes += unused.notes(self.allocation)

    @property
    def devices(self) -> Sequence[Device]:
        return self.allocation.devices(self._asked)

    def import_ahead(self, libraries: Iterable[str], device: Device | None = None) -> None:
        self.launcher.import_ahead(libraries, environment_for(device))

    def confirm_fork(self) -> None:
        """Switch to cold starts if a library that the agents have imported started CUDA."""
        if "cuda" in self.devices and not self.launcher.cold:
            self._inspect(gpus=True)

    @property
    def losses(self) -> list[str]:
        """A description of each lost agent that the run still counts on."""
        cluster = self.launcher.cluster
        cluster.poll(0)
        needed = [agent for agent in cluster.lost if agent in self.allocation.agents]
        return [cluster.describe_loss(agent) for agent in needed]

    def restart_lost(self) -> None:
        losses = "; ".join(self.losses)
        if losses:
            try:
                self.launcher.restart()
            except InputError as error:
                raise InputError(f"{losses}, and could not be replaced: {error}") from None
            self.warnings.append(f"{losses}. It was started again.")

    def leave_out(self, host: str, reason: str) -> None:
        agents = self.allocation.nodes[host]
        for agent in agents:
            self.launcher.cluster.lose(agent, reason)
        self.allocation = self.allocation.without(agents)

    def place(
        self, device: Device, topology: Topology, *, one_process: bool = False
    ) -> list[Placement]:
        """Places the ranks under the agents that are still alive."""
        cluster = self.launcher.cluster
        cluster.poll(0)
        try:
            alive = self.allocation.without(cluster.lost)
            return alive.place(device, topology, one_process=one_process)
        except NoRoom:
            losses = "; ".join(map(cluster.describe_loss, cluster.lost))
            raise CaseFailure("crashed", f"{topology} no longer fits: {losses}") from None

    def jobs(
        self,
        placements: Sequence[Placement],
        task: Callable[..., Task],
        device: Device,
        *,
        threads: int = 1,
        logs: Sequence[Path] = (),
        memory_limit: int | None = None,
        alone: bool = False,
    ) -> list[Job]:
        """The ranks form one process group, at a fresh port. With `alone`, each has its own."""
        hosts = [placement.node.host for placement in placements]
        meeting = Listening(address=LOOPBACK, port=0)
        if not alone:
            peer = next((host for host in hosts if host != hosts[0]), None)
            meeting = self.launcher.open_port(placements[0].agent, peer)
        jobs = []
        core_shares = self.allocation.core_shares(placements)
        for rank, placement in enumerate(placements):
            # A GPU's rank is left to the kernel and Slurm, which know the cores near its card.
            is_pinned = device == "cpu" and len(core_shares[rank]) >= threads
            info = RankInfo(
                rank=0 if alone else rank,
                ranks=1 if alone else len(placements),
                local_rank=placement.local_rank,
                device=device,
                gpus=tuple(gpu.index for gpu in placement.gpus),
                gpu_uuids=tuple(gpu.uuid for gpu in placement.gpus),
                threads=threads,
                cores=core_shares[rank] if is_pinned else (),
                memory_limit=memory_limit,
                **dict(meeting),
            )
            log = logs[rank] if logs else None
            jobs.append(Job(placement.agent, task(rank_info=info), environment_for(device), log))
        return jobs

    def run_anywhere(self, task: Task, returns: type[R], device: Device) -> R:
        agent = min(self.launcher.cluster.alive, default=0)
        return self.launcher.run([Job(agent, task, environment_for(device))], returns)[0]

    def run_or_stop(self, task: Task, returns: type[R], device: Device, *, doing: str) -> R:
        """For a task that comes before training, whose failure is the whole run's."""
        try:
            return self.run_anywhere(task, returns, device)
        except CaseFailure as failure:
            raise InputError(f"could not {doing}: {failure.reason}") from None

    def _inspect(self, *, gpus: bool) -> dict[int, NodeInfo]:
        """If a forked process cannot use a GPU, it tries again in a new interpreter."""
        launcher = self.launcher
        infos = self._inspect_all(gpus=gpus)
        troubled = _with_gpu_problems(infos)
        if launcher.cold or not troubled:
            return infos
        launcher.cold = True
        infos = self._inspect_all(gpus=gpus)
        launcher.cold = _with_gpu_problems(infos) != troubled  # else the fork was not to blame
        if launcher.cold:
            self.notes.append(
                "A forked process could not use CUDA, so every rank was started cold. "
                "Start-up is longer, and epoch times are not affected."
            )
        return infos

    def _inspect_all(self, *, gpus: bool) -> dict[int, NodeInfo]:
        cluster = self.launcher.cluster
        infos = self._inspect_at_once(cluster.alive, gpus=gpus)
        # A node's tasks may have kept each other from a GPU in exclusive mode, so they take turns.
        held = [agent for agent in infos if infos[agent].gpu_problem == GPU_IS_HELD]
        while held:
            one_per_host = list({infos[agent].host: agent for agent in held}.values())
            infos |= self._inspect_at_once(one_per_host, gpus=gpus)
            held = [agent for agent in held if agent not in one_per_host]
        return {agent: infos[agent] for agent in cluster.alive if agent in infos}

    def _inspect_at_once(self, agents: Sequence[int], *, gpus: bool) -> dict[int, NodeInfo]:
        infos = {}
        task = tasks.InspectNode(gpus=gpus)
        groups = [[Job(agent, task, environment_for(None))] for agent in agents]
        endings = self.launcher.run_side_by_side(groups, NodeInfo)
        for agent, ending in zip(agents, endings, strict=True):
            if isinstance(ending, list):
                infos[agent] = ending[0]
            else:
                self.launcher.cluster.lose(agent, f"it could not inspect its hardware ({ending})")
        return infos


def _with_gpu_problems(infos: dict[int, NodeInfo]) -> set[int]:
    return {agent for agent, info in infos.items() if info.gpu_problem}
