"""What the leader can have done on its nodes: survey them, read files, run ranks."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from epochbench.errors import CaseFailure, InputError
from epochbench.launch import slurm, startup, tasks
from epochbench.launch.cluster import Cluster
from epochbench.launch.messages import Listen, Listening, Ready, Warm
from epochbench.launch.pulse import Progress
from epochbench.launch.watch import ANSWER_SECONDS, Job, Limits, Watch
from epochbench.plan.allocation import Allocation, NoRoom, Slot
from epochbench.plan.case import Case, Device, Recipe
from epochbench.plan.hardware import Survey
from epochbench.plan.matrix import Review
from epochbench.plan.source import Source
from epochbench.plan.topology import Topology
from epochbench.record import Record
from epochbench.workload import Context

R = TypeVar("R", bound=Record)

DEFAULT_HANG_SECONDS = 60
_IMPORT_SECONDS = 900  # torch from a cold shared file system, on many nodes at once

# The harness's own code, and what torch imports only when the first optimizer is made.
_BASE_LIBRARIES = (
    "epochbench.measure.equivalence",
    "epochbench.measure.flops",
    "epochbench.measure.inspection",
    "epochbench.measure.loop",
    "epochbench.measure.prepare",
    "epochbench.measure.profiling",
    "epochbench.measure.survey",
    "torch._dynamo",
)


def device_environment(device: Device) -> dict[str, str]:
    offline = {"HF_HUB_OFFLINE": "1"}  # a compute node would wait for the network in vain
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return {"DS_ACCELERATOR": device, **offline, **hidden}


class Launcher:
    def __init__(
        self,
        job: slurm.Job | None,
        shared: Path,
        *,
        hang_seconds: float = DEFAULT_HANG_SECONDS,
        cold: bool = False,
    ) -> None:
        self.job = job
        self.hang_seconds = hang_seconds
        self.cold = cold
        self.notes: list[str] = []
        self.allocation = Allocation({})
        self._asked: Sequence[Device] | None = None
        self._agents = startup.start(job, shared)
        self._cluster = Cluster(self._agents.connections)

    def close(self) -> None:
        self._agents.dismiss()

    def survey(self, asked: Sequence[Device] | None) -> Allocation:
        self._warm(_BASE_LIBRARIES, {"HF_HUB_OFFLINE": "1"})
        surveys = self._survey(gpus=asked is None or "cuda" in asked)
        self._cluster.hosts = {agent: survey.host for agent, survey in surveys.items()}
        self.allocation = Allocation(surveys, self.job.tasks_per_node if self.job else 1)
        self._asked = asked
        return self.allocation

    def confirm_fork(self) -> None:
        """Go over to cold starts if a library that the agents have imported spoilt CUDA."""
        if "cuda" in self._devices and not self.cold:
            self._survey(gpus=True)

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe:
        task = tasks.ReadModel(model=model, context=context)
        reading = self.run_alone(task, tasks.ModelReading, device, doing=f"read {model.path}")
        self._learn(reading.libraries)
        return reading.recipe

    def review(self, strategy: Source, cases: Sequence[Case]) -> Review:
        task = tasks.ReadStrategy(strategy=strategy, cases=tuple(cases))
        doing = f"read {strategy.path}"
        reading = self.run_alone(task, tasks.StrategyReading, cases[0].device, doing=doing)
        self._learn(reading.libraries)
        return reading.review

    def place(self, device: Device, topology: Topology, *, one_process: bool = False) -> list[Slot]:
        """Slots under the agents that are still there."""
        cluster = self._cluster
        cluster.poll(0)
        try:
            alive = self.allocation.without(cluster.lost)
            return alive.place(device, topology, one_process=one_process)
        except NoRoom:
            losses = "; ".join(map(cluster.describe_loss, cluster.lost))
            raise CaseFailure("crashed", f"{topology} no longer fits, as {losses}") from None

    def run(
        self,
        jobs: Sequence[Job],
        returns: type[R],
        limits: Limits | None = None,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> list[R]:
        limits = limits or Limits(hang_seconds=self.hang_seconds)
        values = Watch(self._cluster, jobs, limits, on_progress).run(cold=self.cold)
        return [returns.model_validate_json(value) for value in values]

    def run_alone(self, task: tasks.Task, returns: type[R], device: Device, *, doing: str) -> R:
        """Run a task that comes before training, whose failure is the whole run's."""
        try:
            return self.run([Job(0, task, device_environment(device))], returns)[0]
        except CaseFailure as failure:
            raise InputError(f"could not {doing}: {failure.reason}") from None

    def seats(self, slots: Sequence[Slot], device: Device, threads: int) -> list[tasks.Seat]:
        """Open a fresh port under rank 0's agent, and give each rank its place."""
        first = slots[0]
        peer = next((s.survey.host for s in slots if s.survey.host != first.survey.host), None)
        answers = self._cluster.ask([first.agent], Listen(peer=peer), Listening, ANSWER_SECONDS)
        if not answers:
            raise CaseFailure("crashed", self._cluster.describe_loss(first.agent))
        shares = self.allocation.core_shares(slots)
        return [
            tasks.Seat(
                rank=rank,
                ranks=len(slots),
                local_rank=slot.local_rank,
                device=device,
                gpus=tuple(gpu.index for gpu in slot.gpus),
                gpu_uuids=tuple(gpu.uuid for gpu in slot.gpus),
                threads=threads,
                # A GPU's rank is left to the kernel and Slurm, which know the cores near its card.
                cores=shares[rank] if device == "cpu" and len(shares[rank]) >= threads else (),
                address=answers[first.agent].address,
                port=answers[first.agent].port,
            )
            for rank, slot in enumerate(slots)
        ]

    @property
    def _devices(self) -> Sequence[Device]:
        return self.allocation.devices(self._asked)

    def _survey(self, *, gpus: bool) -> dict[int, Survey]:
        jobs = [Job(agent, tasks.TakeSurvey(gpus=gpus)) for agent in self._cluster.agents]
        try:
            surveys = self.run(jobs, Survey)
            if not self.cold and any(survey.gpu_problem for survey in surveys):
                self.cold = True
                self.notes.append(
                    "A forked process could not use CUDA, so every rank was started cold. "
                    "That lengthens start-up and leaves epoch times as they are."
                )
                surveys = self.run(jobs, Survey)
        except CaseFailure as failure:
            raise InputError(f"could not survey the hardware: {failure.reason}") from None
        return dict(enumerate(surveys))

    def _learn(self, libraries: Sequence[str]) -> None:
        # DeepSpeed picks its device at import, so with two kinds each rank imports for itself.
        if libraries and len(self._devices) == 1 and not self.cold:
            self._warm(libraries, device_environment(self._devices[0]))

    def _warm(self, libraries: Iterable[str], environment: dict[str, str]) -> None:
        order = Warm(libraries=() if self.cold else tuple(libraries), environment=environment)
        self._cluster.ask(self._cluster.agents, order, Ready, _IMPORT_SECONDS)
        if self._cluster.lost:
            raise InputError(self._cluster.describe_loss(min(self._cluster.lost)))
