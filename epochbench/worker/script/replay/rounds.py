"""Follows a script from round to round and pass to pass, for the recorder and the replay alike."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from epochbench.accelerator.torch_private import COMPILED
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.script.events import Fetch, ScriptListener, is_data
from epochbench.worker.script.loaders import Loader
from epochbench.worker.script.replay.recording import RECORDED_STEPS
from epochbench.worker.script.watcher import Watcher

_MOST_TARGETS = 16  # in a pass


class Rounds(ScriptListener, ABC):
    """A round is one turn of the training loop: a step, and other optimizers' updates after it.

    Weights can be set only between rounds, as a GAN uses one forward pass for two updates.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.round = 1  # the number of its step
        self.passes = 0  # that have ended in this round
        self.calls = 0  # in this pass
        self.targets = 0  # in this pass
        self.depth = 0  # of the models that are running
        self._is_ending = self._has_called_a_model = False
        self._hooks = ExitStack()

    @abstractmethod
    def begin_round(self) -> None: ...

    @abstractmethod
    def end_round(self) -> None: ...

    @abstractmethod
    def before_first_model(self) -> None:
        """Of a round. The script has by now done all that it does after a step."""

    @abstractmethod
    def begin_pass(self) -> None:
        """It comes again after each batch that is fetched before the pass has called a model."""

    @abstractmethod
    def before_call(self, inputs: list[Tensor]) -> None: ...

    @abstractmethod
    def meet_target(self, target: Tensor) -> None:
        """Data that the script is about to combine with a model's output, such as labels."""

    def close(self) -> None:
        self._hooks.close()

    def before_fetch(self, loader: Loader) -> None:
        if self._is_ending and loader.trains:
            self._next_round()

    def loader_gave(self, fetch: Fetch) -> None:
        if not self.calls:
            self.begin_pass()

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled() and not self._has_called_a_model:
            self._has_called_a_model = True
            self.before_first_model()

    def after_backward(self) -> None:
        self.passes += 1
        self._next_pass()

    def update_skipped(self) -> None:
        """The script makes the round again, on its next batches."""
        self.passes = 0
        self._next_pass()

    def after_update(self, optimizer: Optimizer) -> None:
        *_, last = self.watcher.updates.values()
        if self._is_ending and self.watcher.current_update is last:
            self._next_round()

    def after_step(self) -> None:
        self._is_ending = True
        if len(self.watcher.updates) == 1:
            self._next_round()
        if self.watcher.steps + 1 == RECORDED_STEPS.start:
            self._hooks.enter_context(self._hooked())

    def _next_round(self) -> None:
        self.end_round()
        self.round, self.passes, self._is_ending = self.watcher.steps + 1, 0, False
        self._has_called_a_model = False
        self.begin_round()
        self._next_pass()

    def _next_pass(self) -> None:
        self.calls = self.targets = 0
        self.begin_pass()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        entries = self.watcher.entries
        with ExitStack() as hooks:
            for entry in entries:
                before = entry.register_forward_pre_hook(
                    self._enter, prepend=True, with_kwargs=True
                )
                hooks.enter_context(before)
                hooks.enter_context(entry.register_forward_hook(self._leave, always_call=True))
            # Under another mode, a compiled model would be compiled again.
            if not any(hasattr(part, COMPILED) for entry in entries for part in entry.modules()):
                hooks.enter_context(_Targets(self))
            os.register_at_fork(after_in_child=hooks.close)  # a loader's workers
            yield

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self.depth += 1
        if self.depth == 1 and torch.is_grad_enabled() and not self.watcher.in_backward:
            inputs = [tensor for tensor in every_tensor((args, kwargs)) if is_data(tensor)]
            with self.watcher.guard:
                self.before_call(inputs)
            self.calls += 1

    def _leave(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.depth -= 1


class _Targets(TorchFunctionMode):
    """Sees each of torch's functions that the script calls outside its models."""

    def __init__(self, rounds: Rounds) -> None:
        super().__init__()
        self._rounds = rounds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            self._look_at([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def _look_at(self, arguments: list[Any]) -> None:
        rounds = self._rounds
        if rounds.depth or not rounds.calls or rounds.watcher.in_backward or len(arguments) < 2:
            return
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if torch.is_grad_enabled() and any(tensor.grad_fn for tensor in tensors):
            for target in filter(is_data, tensors):
                if rounds.targets < _MOST_TARGETS:
                    with rounds.watcher.guard:
                        rounds.meet_target(target)
                    rounds.targets += 1
