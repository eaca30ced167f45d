"""Learns from a script's first step which modules it calls, under what, and in which precision.

Hooks on all modules would slow every later step, so they are there for this one alone.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer

from epochbench.accelerator.torch_private import COMPILED, WRAPPERS
from epochbench.plan.precision import NUMERICS
from epochbench.results.findings import SourceLine
from epochbench.worker.events import Listener
from epochbench.worker.script.events import script_line
from epochbench.worker.script.watcher import Watcher

# By the module of a frame that the backward pass is called under. The first that fits counts.
_TRAINERS = {
    "transformers.trainer": "transformers' Trainer",
    "lightning.pytorch": "Lightning's Trainer",
    "pytorch_lightning": "Lightning's Trainer",
    "lightning.fabric": "Fabric",
    "lightning_fabric": "Fabric",
    "accelerate": "Accelerate",
}
_WRAPPERS = {
    "DeepSpeedEngine": "DeepSpeed",
    "FSDPModule": "FSDP2",
    "FullyShardedDataParallel": "FSDP",
    "DistributedDataParallel": "DDP",
}
# A script may also compute in fp64, which --precision does not offer.
_PRECISIONS = {torch.float64: "fp64"} | {
    getattr(torch, numerics.dtype_name): numerics.number_format
    for numerics in NUMERICS.values()
    if numerics.dtype_name
}


class Discovery(Listener):
    def __init__(self, watcher: Watcher) -> None:
        self.precision = "fp32"
        self.precision_line: SourceLine | None = None
        self._watcher = watcher
        self._depth = 0
        self._outermost: dict[nn.Module, None] = {}
        self._entries: dict[nn.Module, None] = {}
        self._entry_depth = 0  # of the entry that is running, or 0
        self._roots: dict[nn.Module, bool] = {}  # with whether it trains
        self._input_shape: tuple[int, ...] = ()
        self._callers: set[str] = set()

    @contextmanager
    def first_step(self) -> Iterator[None]:
        with (
            self._watcher.listening(self, first=True),  # the others need the models at the update
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield
        self._watcher.watch_models(list(self._outermost))
        if self.precision == "fp32" and self._watcher.accelerator.uses_tf32():
            self.precision = "tf32"

    @property
    def engine(self) -> str:
        modules = (module for model in self._watcher.models for module in model.modules())
        classes = {kind.__name__ for module in modules for kind in type(module).mro()}
        trainers = (name for prefix, name in _TRAINERS.items() if prefix in self._callers)
        wrappers = (name for kind, name in _WRAPPERS.items() if kind in classes)
        names = filter(None, [next(trainers, None), next(wrappers, None)])
        return " with ".join(names) or "plain PyTorch"

    def before_backward(self, loss: Tensor) -> None:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            parts = str(frame.f_globals.get("__name__")).split(".")
            self._callers |= {parts[0], ".".join(parts[:2])}

    def before_update(self, optimizer: Optimizer) -> None:
        self._watcher.entries = list(self._entries)
        held = set(map(id, self._watcher.current_update.held))

        def order(root: nn.Module) -> tuple[bool, bool]:
            return held.isdisjoint(map(id, root.parameters())), not self._roots[root]

        self._watcher.roots = sorted(self._roots, key=order)

    def _enter(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth += 1
        is_outermost = self._depth == 1 and not self._watcher.in_backward
        if is_outermost and _is_trainable(module):
            self._outermost[module] = None
        if is_outermost and (any(True for _ in module.parameters()) or list(module.buffers())):
            root = owner_of(module)
            trains = torch.is_grad_enabled() and _is_trainable(module)
            self._roots[root] = self._roots.get(root, False) or trains
        if not (self._entry_depth or self._watcher.in_backward or _is_wrapper(module)):
            self._entry_depth = self._depth
            if _is_trainable(module):
                self._entries[module] = None
        self._note_layout(module, args, is_outermost=is_outermost)
        device = self._watcher.case.device
        if torch.is_autocast_enabled(device):
            self._note(torch.get_autocast_dtype(device))

    def _note_layout(
        self, module: nn.Module, args: tuple[object, ...], *, is_outermost: bool
    ) -> None:
        """A recurrent or attention layer shows which dimension of an input is the batch's."""
        first = args[0] if args else None
        shape = tuple(first.shape) if isinstance(first, Tensor) and not first.is_nested else ()
        if is_outermost:
            self._input_shape = shape
        is_sequential = isinstance(module, nn.RNNBase | nn.MultiheadAttention)
        if is_sequential and not module.batch_first and len(shape) == 3:
            is_as_given = shape[0] != shape[1] and shape[:2] == self._input_shape[:2]
            self._watcher.is_time_first |= is_as_given

    def _leave(self, _: nn.Module, __: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            if self._depth == self._entry_depth:
                self._entry_depth = 0
            self._depth -= 1
            if isinstance(output, Tensor):
                self._note(output.dtype)

    def _note(self, dtype: torch.dtype) -> None:
        if self.precision == "fp32" and dtype in _PRECISIONS and torch.is_grad_enabled():
            self.precision, self.precision_line = _PRECISIONS[dtype], script_line()


def _is_trainable(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _is_wrapper(module: nn.Module) -> bool:
    """Whether the script might not call it at 1x1. Lightning calls its module only under DDP."""
    children = {name for name, _ in module.named_children()}
    if COMPILED in children:  # no hook can look inside
        return False
    return hasattr(module, "training_step") or bool(children and children <= WRAPPERS)


def owner_of(module: nn.Module) -> nn.Module:
    """The outermost module that calls it from a method of its own, such as `training_step`."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        caller = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if not hasattr(type(caller), code.co_name):  # a function that was given a model
            continue
        if issubclass(type(caller), nn.Module) and module in cast(nn.Module, caller).modules():
            module = cast(nn.Module, caller)
    return module
