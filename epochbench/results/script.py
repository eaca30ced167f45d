"""What was seen of a script as it ran."""

from pathlib import Path

from epochbench.plan.settings import BatchMode
from epochbench.record import Record
from epochbench.results.fingerprint import Fingerprint


class Scale(Record):
    """Of one audited update. Its gradient is that of `loss`, which is `factor` times the mean of
    what the ranks computed before they multiplied it by constants.
    """

    optimizer: int
    factor: float
    loss: float
    norm: float  # of the gradient, after any clipping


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
