"""The leader's handle on its agents: it has them import libraries, open ports and run jobs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from epochbench.errors import CaseFailure, InputError
from epochbench.launch import startup, watch
from epochbench.launch.cluster import Cluster
from epochbench.launch.heartbeat import Progress
from epochbench.launch.job import Job as ClusterJob
from epochbench.launch.messages import Listen, Listening, Ready, Warm
from epochbench.launch.watch import ANSWER_SECONDS, Job, Limits, Watch
from epochbench.record import Record

R = TypeVar("R", bound=Record)

_IMPORT_SECONDS = 900  # torch from a cold shared file system, on many nodes at once


class Launcher:
    def __init__(
        self, job: ClusterJob | None, shared: Path, hang_seconds: float, cold: bool = False
    ) -> None:
        self.job = job
        self.hang_seconds = hang_seconds
        self.cold = cold  # whether each job gets a new interpreter in place of a fork
        self.agents = startup.start(job, shared)
        self.cluster = Cluster(self.agents.connections, self.agents.hosts)
        self._shared = shared
        self._imports: list[Warm] = []

    def close(self) -> None:
        self.agents.dismiss(patiently=not self.cluster.lost)

    def restart(self) -> None:
        """Replace the lost agents with ones that have imported the same."""
        old, names = self.cluster, self.agents.hosts
        agents = startup.restart(self.agents, old.lost, self.job, self._shared)
        if agents.hosts != names:
            agents.dismiss(patiently=False)
            raise InputError(next(iter(agents.absent.values()), "other nodes joined in its place."))
        self.agents, self.cluster = agents, Cluster(agents.connections, [*old.hosts.values()])
        for order in self._imports:
            self.cluster.ask(self.cluster.agents, order, Ready, _IMPORT_SECONDS)

    @property
    def absent(self) -> dict[str, str]:
        """The nodes that never answered or no longer do, and why."""
        cluster = self.cluster
        cluster.poll(0)
        lost = {cluster.hosts[agent]: cluster.describe_loss(agent) for agent in cluster.lost}
        return self.agents.absent | lost

    def require_all(self) -> None:
        for reason in self.absent.values():
            raise InputError(reason)

    def import_ahead(self, libraries: Iterable[str], environment: Mapping[str, str]) -> None:
        """Have the agents import these, so that no process forked from now on has to."""
        imported = {name for order in self._imports for name in order.libraries}
        wanted = tuple(name for name in libraries if name not in imported)
        if wanted and not self.cold:
            self._imports.append(order := Warm(libraries=wanted, environment=dict(environment)))
            self.cluster.ask(self.cluster.agents, order, Ready, _IMPORT_SECONDS)

    def open_port(self, agent: int, peer: str | None) -> Listening:
        """For this agent's next job. Without a `peer` that must reach it, it is on loopback."""
        if peer and self.job and self.job.launcher != "Slurm":
            peer = self.cluster.address_of(peer)
        answers = self.cluster.ask([agent], Listen(peer=peer), Listening, ANSWER_SECONDS)
        if not answers:
            raise CaseFailure("crashed", self.cluster.describe_loss(agent))
        return answers[agent]

    def run(
        self,
        jobs: Sequence[Job],
        returns: type[R],
        limits: Limits | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> list[R]:
        (ending,) = self.run_side_by_side([jobs], returns, limits, on_progress)
        if isinstance(ending, Exception):
            raise ending
        return ending

    def run_side_by_side(
        self,
        groups: Sequence[Sequence[Job]],
        returns: type[R],
        limits: Limits | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> list[list[R] | CaseFailure | InputError]:
        limits = limits or Limits(hang_seconds=self.hang_seconds)
        watches = [Watch(self.cluster, jobs, limits, on_progress) for jobs in groups]
        return [
            list(map(returns.model_validate_json, ending)) if isinstance(ending, list) else ending
            for ending in watch.run(self.cluster, watches, cold=self.cold)
        ]
