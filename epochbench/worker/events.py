"""The events of training. The built-in loop and a watched script are two sources of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from epochbench.accelerator import Accelerator
from epochbench.launch.heartbeat import Heartbeat
from epochbench.results.findings import Finding
from epochbench.worker.group import Group
from epochbench.worker.verify.gradients import Projection


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """Of one update. The mean of `own` over the ranks should be `applied`."""

    step: int
    own: Projection  # what this rank computed
    applied: Projection  # what its optimizer got
    tolerance: float  # as a share of a gradient's norm
    clip_norm: float | None = None
    previous: Projection | None = None  # what the optimizer got in the last audited step
    # Only the run at 1x1 can tell a script's right scale, so its `own` is scaled to fit `applied`.
    is_fitted: bool = False


class Listener:
    """A meter or a check. It overrides the events that it needs."""

    def before_steps(self) -> None:
        """The clock starts."""

    def before_batch(self) -> None:
        """Training asks for a batch. `waited_for_data` follows."""

    def after_fetch(self, batch: Any) -> None: ...

    def waited_for_data(self, seconds: float) -> None: ...

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        """Under DataParallel, each device's thread calls this with its own copy of the model."""

    def before_backward(self, loss: Tensor) -> None:
        """The loss is detached, and has no loss scaler's scale."""

    def backward_starts_at(self, root: Tensor) -> None:
        """Before the backward pass, with the tensor that it goes back from."""

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def read_gradients(self, gradients: Gradients) -> None:
        """Only in audited steps. All ranks get this event together."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None: ...


class Source(ABC):
    """One rank's training, as meters and checks see it."""

    is_approximate = False  # its updates differ from the baseline's by design
    batch_leader: int | None = None  # the first rank with this one's batch, if ranks share batches

    def __init__(self, accelerator: Accelerator, group: Group, heartbeat: Heartbeat) -> None:
        self.accelerator = accelerator
        self.group = group
        self.heartbeat = heartbeat
        self.steps = 0  # that have ended
        self.listeners: list[Listener] = []

    @contextmanager
    def listening(self, *listeners: Listener, first: bool = False) -> Iterator[None]:
        """With `first`, they get each event before those that are listening already."""
        earlier = self.listeners
        self.set_listeners([*listeners, *earlier] if first else [*earlier, *listeners])
        try:
            yield
        finally:
            self.set_listeners([other for other in self.listeners if other not in listeners])

    def set_listeners(self, listeners: list[Listener]) -> None:
        self.listeners = listeners

    @property
    @abstractmethod
    def optimizer(self) -> Optimizer:
        """The one whose updates count as steps."""

    @abstractmethod
    def replicated_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Those in which the ranks must agree, whole and by name. All ranks call this together."""

    @abstractmethod
    def why_no_gradients(self) -> Finding | None:
        """Asked if no audited step had gradients to read. None if that was to be expected."""

    def why_unreadable(self) -> Finding | None:
        """Why its weights and gradients cannot be judged. All ranks call this together."""
        return None

    def describe_end(self) -> str:
        """For a message about the state after the last step."""
        return "at the end of training"

    def synchronize(self) -> None:
        """Waits for all the work that the steps so far have started."""
        self.accelerator.synchronize()

    def end_step(self) -> None:
        self.steps += 1
        for listener in self.listeners:
            listener.after_step()


NO_FINITE_GRADIENT = Finding.not_verified(
    "no finite gradient", "no audited step had a finite gradient that could be read"
)
