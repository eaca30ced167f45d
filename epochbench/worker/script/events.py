"""The events that only a script has, and what they tell of."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epochbench import locations
from epochbench.accelerator.torch_private import is_flat_parameter, local, whole
from epochbench.results.findings import SourceLine
from epochbench.worker.events import Listener
from epochbench.worker.script.loaders import Loader
from epochbench.worker.verify.gradients import Projection


def script_line() -> SourceLine | None:
    """The innermost line of the user's own that is running."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if locations.is_users(file):
            return SourceLine.of(Path(file), number)
    return None


def is_data(tensor: Tensor) -> bool:
    """A number, such as a count of all ranks' tokens, is the script's own business."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.ndim > 0 and not tensor.requires_grad


@dataclass
class Fetch:
    """One batch of a loader. The replay puts another in its place."""

    loader: Loader
    batch: Any
    size: int | None  # in samples of the data set, if the loader collates them
    samples: str | None  # as `Collated` has them
    indices: str | None = None  # likewise


class Clip(NamedTuple):
    """One call of torch's gradient clipping."""

    weights: list[Tensor]
    is_by_norm: bool  # by the 2-norm, and so by nothing but each gradient's own norm
    given_norm: Tensor | None  # if the script took the norm itself, before this call


class Reading(NamedTuple):
    """The gradients of one update."""

    own: Projection  # what this rank computed, scaled so that the ranks' mean is `reduced`
    reduced: Projection  # what the optimizer would have got without clipping
    applied: Projection
    clipped_from: Tensor | None  # each gradient's norm as the clipping found it, if there was any
    clips_own: bool  # each rank clips its own gradient, before they are reduced


class Update:
    """One optimizer's weights and gradients. All ranks read them together."""

    is_resident = True  # its weights stay on the device between steps
    keeps_gradients = True  # in `.grad`, between two passes

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.number = 0  # among the script's optimizers, in the order of their first updates
        self.trained_shapes: list[tuple[int, ...]] = []  # at its first update

    @property
    def weights(self) -> list[nn.Parameter]:
        """The frozen ones too, as they may be thawed. Not a copy that FSDP has freed."""
        return [weight for weight in self.held if not _is_freed(weight)]

    @property
    def held(self) -> list[nn.Parameter]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    @property
    def loss_scale(self) -> float:
        """Where the engine scales the loss without a GradScaler."""
        return 1

    @property
    def clip_norm(self) -> float:
        """Where the engine clips as a part of its update. 0 is no clipping."""
        return 0

    @property
    def overflow(self) -> Tensor | bool:
        """A fused optimizer is called even after an overflow, and skips the update itself."""
        found_inf = getattr(self.optimizer, "found_inf", None)
        return False if found_inf is None else found_inf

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


def _is_freed(weight: Tensor) -> bool:
    own = local(weight)
    return type(own) is nn.Parameter and own.numel() > 0 and not own.untyped_storage().size()


class ScriptListener(Listener):
    """A script has any number of loaders and optimizers, and does more than train.

    Its `before_forward` comes from the second step on, with the arguments and keywords as `inputs`.
    It comes for a wrapper such as DDP, and again for the module inside.
    """

    def before_fetch(self, loader: Loader) -> None: ...

    def after_fetching(self, loader: Loader) -> None:
        """It follows each `before_fetch`, also where no batch came."""

    def loader_gave(self, fetch: Fetch) -> None: ...

    def before_scaling(self, scaler: Any) -> None:
        """Of the loss, by a GradScaler that is enabled."""

    def update_skipped(self) -> None:
        """By a GradScaler, as the gradients have overflowed."""

    def read_update(self, reading: Reading) -> None:
        """From the `GradientReader`. All ranks get this event together."""

    def clipping(self, clip: Clip) -> AbstractContextManager[None]:
        return nullcontext()

    def before_saving(self) -> None: ...
