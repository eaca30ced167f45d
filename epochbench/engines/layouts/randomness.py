"""Ranks that read the same batch share a seed, so that they augment it alike.

Their dropout must still differ, as each works on other tokens or other blocks.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from epochbench.accelerator import Accelerator, host_random


@contextmanager
def of_this_rank(accelerator: Accelerator) -> Iterator[None]:
    """Whatever a rank draws within this, its generators are in step with its peers' afterwards."""
    seed = int(torch.randint(2**31, ())) + accelerator.rank_info.rank
    states = {generator: generator.get_state() for generator in accelerator.generators()}
    with host_random.Fork(seed).drawing():
        try:
            for generator in states:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in states.items():
                generator.set_state(state)
