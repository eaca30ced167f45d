"""Follows each operation of one forward pass, for what sharding cannot take."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from epochbench.accelerator.torch_private import version_of
from epochbench.engines.hazards import is_within, named_blocks
from epochbench.engines.objective import Objective
from epochbench.plan.hazard import Hazard, HazardKind
from epochbench.worker.survey.calls import enclosing, hookable_modules, tensors_in
from epochbench.worker.survey.decisions import Decisions


class PassWatch(TorchFunctionMode):
    def __init__(self, model: Objective) -> None:
        super().__init__()
        self.hazards: list[Hazard] = []
        self._model = model
        self._running: list[str] = []
        # Modules' inputs and outputs, each with its module, that module's caller and its version.
        self._passed: list[tuple[Tensor, str, str, int]] = []
        self._blocks = list(named_blocks(model))
        self._owners: defaultdict[int, list[str]] = defaultdict(list)
        for name, module in model.named_modules():
            for weight in module.parameters(recurse=False):
                self._owners[id(weight)].append(name)

    @contextmanager
    def watching(self) -> Iterator[None]:
        decisions = Decisions(self._model)
        with ExitStack() as hooks, decisions.watching(), self:
            for name, module in hookable_modules(self._model).items():
                before, after = partial(self._before, name), partial(self._after, name)
                hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield
        for tensor, name, caller, version in self._passed:
            if version_of(tensor) != version:
                self._found("edited in place", name, caller)
        self._passed.clear()
        self.hazards += decisions.hazards

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._running and tensors_in(result):  # a weight's type or device may be read anywhere
            for tensor in tensors_in((args, kwargs)):
                self._check_use(self._owners.get(id(tensor), []))
        return result

    def _check_use(self, owners: list[str]) -> None:
        blocks = [block for block in self._blocks if any(is_within(o, block) for o in owners)]
        missed = [block for block in blocks if block not in self._running]
        if not any(owner in self._running for owner in owners):
            missed += owners
        for name in missed:
            self._found("read outside", name, enclosing(self._running, name))

    def _before(self, name: str, _: nn.Module, inputs: object) -> None:
        self._keep(name, inputs)
        self._running.append(name)

    def _after(self, name: str, _: nn.Module, __: object, output: object) -> None:
        self._running.pop()
        self._keep(name, output)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(partial(self._got_gradient, name))

    def _keep(self, name: str, value: object) -> None:
        caller = enclosing(self._running, name)
        for tensor in tensors_in(value):
            if not is_lazy(tensor) and not tensor.is_inference():
                self._passed.append((tensor, name, caller, version_of(tensor)))

    def _got_gradient(self, name: str, _: Tensor) -> None:
        if self._running:
            self._found("differentiated", name, enclosing(self._running, name))

    def _found(self, kind: HazardKind, module: str, scope: str) -> None:
        self.hazards.append(Hazard(kind=kind, module=module, scope=scope))
