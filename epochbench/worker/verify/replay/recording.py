"""What the engine's steps left behind: all that is needed to make them again."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epochbench.accelerator import Accelerator, host_random
from epochbench.worker.checks.gradient_audit import AuditResult
from epochbench.worker.verify.replay.first_pass import FirstPass
from epochbench.worker.verify.replay.snapshot import Snapshot
from epochbench.worker.verify.start import Start
from epochbench.worker.verify.state import State, Variables
from epochbench.worker.verify.step_gradients import StepGradients

Snapshots = dict[str, Snapshot]


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool


@dataclass
class Pass:
    indices: Tensor
    batch: Any
    seed: int
    state: Variables | None = None  # the buffers and the variables that moved, as it read them
    chunks: int = 0  # how many forward passes the strategy made of it


@dataclass
class Step:
    """Only rank 0 keeps the weights and the gradient."""

    number: int
    passes: list[Pass]
    epochs_done: float | None = None
    read: StepGradients | None = None
    audit: AuditResult | None = None  # None if nothing was applied, or it could not be read
    is_replayed: bool = False  # else it only moves the workload's own counters and generators on
    rates: list[float] = field(default_factory=list)
    state: Variables = field(default_factory=dict)  # all variables, as its first pass read them
    edited: Variables = field(default_factory=dict)  # the weights that its passes edit, after those
    before: Snapshots = field(default_factory=dict)
    updated: Snapshots = field(default_factory=dict)  # before the workload's `after_step`, if any
    after: Snapshots = field(default_factory=dict)
    gradient: dict[str, Snapshot | None] = field(default_factory=dict)
    drew: bytes | None = None  # the generators' state after the last pass, if that drew from them

    def has_gradient(self, name: str) -> bool:
        """Whether the optimizer got one that is not all 0."""
        return bool(self.read and name in self.gradient and not self.read.applied.is_zero(name))


@dataclass
class Recording:
    first_pass: FirstPass
    start: Start
    steps: list[Step] = field(default_factory=list)
    in_eval_mode: Step | None = None
    latest_weights: Snapshots = field(default_factory=dict)  # that were kept whole
    parameters: dict[str, Parameter] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)  # the optimizer's settings
    schedule: list[float] = field(default_factory=list)
    communicates: bool = False
    shares_statistics: bool = False  # of batch norm
    moved: set[str] = field(default_factory=set)  # variables, on any rank
    caches: set[str] = field(default_factory=set)  # variables that each process fills for itself
    disagreeing: set[str] = field(default_factory=set)  # those that differed between the ranks
    state_follows_ranks: bool = False  # rightly, so one rank's share alone moves it otherwise
    has_lead_in: bool = False  # its first steps were dropped
    starts_with_disagreement: bool = False  # then one process's state at its start is unknown
    only_variables: Collection[str] = ()  # if the check is of these alone
    unseen: set[str] = field(default_factory=set)  # variables that it waited for in vain
    changed_module: str | None = None  # by the strategy, such as a dropout's probability
    changed_settings: Variables = field(default_factory=dict)  # as the strategy left them
    is_contiguous: bool = True
    flattens: bool = False  # the optimizer is given other tensors than the parameters
    trained_share: float = 1
    in_bf16: bool = False

    @property
    def depends_on_ranks(self) -> bool:
        """Then a rank's share alone need not give that rank's gradient."""
        return self.communicates or self.state_follows_ranks

    def steps_with_state(self) -> list[Step]:
        """Those whose weights were kept, and one more, which reads the state that they left."""
        steps = [step for step in self.steps if step.state]
        return steps if self.in_eval_mode else steps[: len(self.scheduled_steps()) + 1]

    def scheduled_steps(self) -> list[Step]:
        return [step for step in self.steps if step.state and step.epochs_done is not None]

    def weights_before(self, step: Step) -> Snapshots:
        """A step outside the schedule changes no weight, and has only samples of them."""
        return step.before if step.epochs_done is not None else self.latest_weights


def random_state(accelerator: Accelerator, state: State | None = None) -> bytes:
    """Of the global generators, and of the workload's own."""
    own = state.generator_states() if state else b""
    return accelerator.random_state() + host_random.state_bytes() + own
