"""How a rank takes its device and keeps time on it, on a CPU and on CUDA."""

import itertools
import os
import time
from contextlib import suppress
from typing import Protocol

import torch

from epochbench.launch.tasks import Seat
from epochbench.plan.case import Precision


def claim(seat: Seat, precision: Precision, *, repeatable: bool = False) -> torch.device:
    """`repeatable` gives up speed for kernels that round alike in every process."""
    if seat.cores:
        os.sched_setaffinity(0, seat.cores)  # threads inherit this, and none has been started
    os.environ["OMP_NUM_THREADS"] = str(seat.threads)  # or Fabric picks a number of its own
    torch.set_num_threads(seat.threads)
    if seat.device == "cpu":
        # Else gloo's socket thread preempts the thread whose lock it needs, and spins for a whole
        # time slice. That adds milliseconds to a collective, at random.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return torch.device("cpu")
    torch.cuda.set_device(seat.gpus[0])
    # cuDNN uses TF32 unless it is told not to.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    # Tuned in the warm-up. The choice is kept by thread, and DataParallel's last for one step.
    torch.backends.cudnn.benchmark = not repeatable and len(seat.gpus) == 1
    torch.backends.cudnn.deterministic = repeatable
    return torch.device("cuda", seat.gpus[0])


def synchronize(seat: Seat) -> None:
    for gpu in seat.gpus:
        torch.cuda.synchronize(gpu)


def random_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


class StepClock(Protocol):
    def mark(self) -> None:
        """Note the moment at which the device finishes all that it has been given so far."""

    def intervals(self) -> list[float]:
        """The seconds between marks. The device must have been synchronised."""


class _HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self._marks)]


class _EventClock:
    """Reads its events after the epoch, so that the loop never waits for the GPU."""

    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._marks.append(event)

    def intervals(self) -> list[float]:
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._marks)]


def step_clock(device: torch.device) -> StepClock:
    return _EventClock() if device.type == "cuda" else _HostClock()
