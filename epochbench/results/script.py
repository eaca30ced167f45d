"""What was seen of a script as it ran."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict

from epochbench.plan.settings import BatchMode
from epochbench.record import Record
from epochbench.results.fingerprint import Fingerprint


class Scale(Record):
    """Of one audited update. Its gradient is `factor` times the mean of what the ranks computed
    before they multiplied it by constants.
    """

    model_config = ConfigDict(extra="allow")  # format 1 allows a loss and a norm here too

    optimizer: int
    factor: float


class Setting(Record):
    """One of an optimizer's settings, such as `lr`, in one of its parameter groups."""

    optimizer: int
    group: int
    name: str
    values: tuple[float, ...]  # at each update, up to its last change

    def at(self, update: int) -> float:
        return self.values[min(update, len(self.values) - 1)]


class Coverage(Record):
    """What all ranks together read in one epoch."""

    # How two samples are told apart. By `count`, those of different ranks are taken to differ.
    by: Literal["index", "content", "count"]
    read: int
    distinct: int
    is_whole: bool = True  # else it is of the start of a long stream


class StepSamples(Record):
    """The rows that all ranks together gave their models in one step."""

    read: int
    new: int  # that no earlier step had


class Reads(Record):
    """By one rank, of all that is neither installed nor ours."""

    files: tuple[Path, ...] = ()
    folders: tuple[Path, ...] = ()  # that it listed
    problem: str | None = None  # why only Python's own reads are known


class Observation(Record):
    """A line is where to look in the script, as the start of a message."""

    engine: str
    samples: int  # of the timed steps, over all ranks
    global_batch: int
    batch_mode: BatchMode | None = None  # by the baseline's batch
    precision: str
    precision_line: str
    data_line: str
    evaluation_seconds: float
    checkpoint_seconds: float
    scales: tuple[Scale, ...]
    audit_fault: str | None = None  # of a baseline, which then edits its gradients itself
    fingerprint: Fingerprint | None
    start: str | None = None  # a digest of the weights before the first update
    settings: tuple[Setting, ...] = ()
    follows_its_loss: bool = False  # its schedule does, so no two runs need have the same
    overflows: tuple[int, ...] = ()  # the step of each update that a loss scaler skipped
    coverage: tuple[Coverage, ...] = ()
    first_steps: tuple[StepSamples, ...] = ()
    is_stream: bool = False
    is_sliced: bool = False  # it trains on only a part of each of its loader's batches
    hides_gpus: bool = False  # it takes every GPU that it sees, so it is shown only its case's
    flops_per_sample: float | None = None
