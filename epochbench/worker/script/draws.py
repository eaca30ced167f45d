"""The state of the global random generators that a script draws from."""

import json
import random
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from epochbench.accelerator import Accelerator


class Draws(NamedTuple):
    python: Any
    numpy: Any
    host: Tensor
    device: Tensor | None  # of each of its GPUs in turn. DataParallel has several

    @classmethod
    def now(cls, accelerator: Accelerator | None = None) -> Self:
        """With no accelerator, of the host alone."""
        device = None
        if accelerator and accelerator.has_own_memory:
            module = torch.get_device_module(accelerator.device)
            device = torch.cat([module.get_rng_state(gpu) for gpu in accelerator.rank_info.gpus])
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), device)

    @classmethod
    def from_text(cls, text: str) -> Self:
        (version, words, gauss), (algorithm, keys, *position), host, device = json.loads(text)
        return cls(
            python=(version, tuple(words), gauss),
            numpy=(algorithm, np.array(keys, np.uint32), *position),
            host=torch.tensor(host, dtype=torch.uint8, device="cpu"),
            device=device and torch.tensor(device, dtype=torch.uint8, device="cpu"),
        )

    def as_text(self) -> str:
        return json.dumps(self, default=lambda array: array.tolist())

    def restore(self, accelerator: Accelerator) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.host)
        if self.device is not None:
            module = torch.get_device_module(accelerator.device)
            gpus = accelerator.rank_info.gpus
            states = self.device.split(len(module.get_rng_state(gpus[0])))
            for gpu, state in zip(gpus, states, strict=False):  # a resume may have fewer or more
                module.set_rng_state(state.clone(), gpu)

    def is_at(self, other: "Draws") -> bool:
        """Whether no number was drawn between the two."""
        if not (self.device is None or other.device is None or self.device.equal(other.device)):
            return False
        is_same_numpy = all(map(np.array_equal, self.numpy, other.numpy))
        return bool(self.python == other.python and is_same_numpy and self.host.equal(other.host))
