"""The events that only a script has, and what they tell of."""

import inspect
import traceback
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from epochbench import locations
from epochbench.accelerator.torch_private import is_flat_parameter, whole
from epochbench.results.findings import SourceLine
from epochbench.worker.events import Listener


def script_line() -> SourceLine | None:
    """The innermost line of the user's own that is running."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if locations.is_users(file):
            name = Path(file).name.encode(errors="backslashreplace").decode()  # it may not be UTF-8
            return SourceLine(file=name, number=number)
    return None


@dataclass(eq=False)
class Loader:
    source: "weakref.ref[DataLoader[Any]]"  # weak, so that its workers end when they would
    line: SourceLine | None
    batch_size: int
    first_shape: tuple[int, ...] = ()
    trains: bool = False  # its batch was the last before a backward pass
    sampler_epochs: list[int | None] = field(default_factory=list)  # as each pass over it began

    def samples_in(self, shape: tuple[int, ...]) -> int:
        """Of its batch's first tensor, or of what a script made of that. Time may come first."""
        first = self.first_shape = self.first_shape or shape
        if len(shape) < 2:
            return shape[0] if shape else self.batch_size
        is_collated_so = first[0] != self.batch_size and first[1:2] == (self.batch_size,)
        is_transposed = shape[0] != self.batch_size == shape[1] and shape[1:2] != first[1:2]
        return shape[1] if is_collated_so or is_transposed else shape[0]

    @property
    def sampler(self) -> Any:
        loader = self.source()
        inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        return getattr(loader, "sampler", None) if inner is None else inner


class Update:
    """One optimizer's weights and gradients. All ranks read them together."""

    is_resident = True  # its weights stay on the device between steps
    keeps_gradients = True  # in `.grad`, between two passes

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def weights(self) -> list[nn.Parameter]:
        held = (weight for group in self.optimizer.param_groups for weight in group["params"])
        return [weight for weight in held if weight.requires_grad]

    @property
    def loss_scale(self) -> float:
        """Where the engine scales the loss without a GradScaler."""
        return 1

    def is_partitioned(self, weight: Tensor) -> bool:
        """Into flat parts, one for each rank."""
        return hasattr(weight, "ds_shape") or is_flat_parameter(weight)

    def shape_of(self, weight: Tensor) -> tuple[int, ...]:
        return tuple(weight.shape)

    def gradients(self) -> Iterator[tuple[nn.Parameter, Tensor | None]]:
        scale = getattr(self.optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        for weight in self.weights:
            gradient = None if weight.grad is None else whole(weight.grad)
            yield weight, gradient if gradient is None or scale is None else gradient / scale


class ScriptListener(Listener):
    """A script has any number of loaders and optimizers, and does more than train.

    Its `before_forward` comes from the second step on, with the arguments and keywords as `inputs`.
    It comes for a wrapper such as DDP, and again for the module inside.
    """

    def before_fetch(self, loader: Loader) -> None: ...

    def loader_gave(self, loader: Loader, batch: Any) -> None: ...

    def backward_starts_at(self, root: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def clipping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_saving(self) -> None: ...
