"""A workload's model and batches as fake tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from epochbench.accelerator import torch_private
from epochbench.accelerator.transfer import map_tensors
from epochbench.engines.building import meta
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.worker import loading
from epochbench.workload import Workload


class Faked:
    """`workload` has the fake model. Use that model and its batches only within `running`."""

    def __init__(self, workload: Workload) -> None:
        self.mode = torch_private.fake_tensors()
        network = meta.outline(workload)
        fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in network.modules():
            for name, tensor in meta.own_tensors(module).items():
                if not is_lazy(tensor):
                    setattr(module, name, fakes.setdefault(tensor, self._fake(tensor)))
        self.workload = replace(workload, model=lambda: network)

    def batch(self, real: Any) -> Any:
        return map_tensors(self._fake, real)

    @contextmanager
    def running(self, case: Case) -> Iterator[None]:
        with self.refusing_values(case), self.mode:
            yield

    @contextmanager
    def refusing_values(self, case: Case) -> Iterator[None]:
        try:
            yield
        except torch_private.NEEDS_VALUES as error:
            frame = loading.last_frame_in(case.model.path, error)
            where = f" at line {frame.lineno}" if frame else ""
            raise InputError(
                f"the shapes or the branches of {case.model.name} depend on its data "
                f"({error.func}{where}), so a step cannot be traced without values. Run it with "
                "--steps 2 to measure its memory."
            ) from None

    def _fake(self, tensor: Tensor) -> Tensor:
        with self.mode:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype)
            is_weight = isinstance(tensor, nn.Parameter)
            return nn.Parameter(empty, tensor.requires_grad) if is_weight else empty
