"""The fastest that a device multiplies matrices, where its published peak is not known."""

import torch

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.engines.objective import AUTOCAST_DTYPES
from epochbench.launch.heartbeat import Heartbeat
from epochbench.results.telemetry import Measurement

_SIDES = [2**power for power in range(8, 15)]
_PRODUCTS = 5  # of each size. The first also loads its kernel
_LONG_ENOUGH_SECONDS = 0.02  # for one product, so that launching it does not count


def measure(task: tasks.MeasurePeak, heartbeat: Heartbeat) -> Measurement:
    """In TFLOP/s."""
    accelerator = accelerator_for(task.rank_info)
    accelerator.claim(task.case.precision)
    best_tflops = 0.0
    dtype = AUTOCAST_DTYPES.get(task.case.precision, torch.float32)
    for side in _SIDES:
        if best_tflops and not accelerator.has_room_for(side**2 * dtype.itemsize):
            break
        # Random values, as zeros draw less power and so run at a higher clock.
        left, right, out = torch.randn(3, side, side, dtype=dtype, device=accelerator.device)
        clock = accelerator.step_clock()
        clock.mark()
        for _ in range(_PRODUCTS):
            torch.mm(left, right, out=out)
            clock.mark()
        accelerator.synchronize()
        heartbeat.tick()
        seconds = min(clock.intervals())
        best_tflops = max(best_tflops, 2 * side**3 / seconds / 1e12)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return Measurement(value=best_tflops)
