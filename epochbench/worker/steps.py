"""One rank's run of steps, as its clock saw them."""

import statistics
from dataclasses import dataclass

from torch import Tensor

from epochbench.results import segments
from epochbench.results.result import RankEpoch


@dataclass(frozen=True)
class Steps:
    began: float  # wall-clock
    seconds: float
    cpu_seconds: float
    step_seconds: list[float]
    learning_rates: list[float]
    data_wait_seconds: float
    losses: Tensor
    tokens: int | None

    def summary(self) -> RankEpoch:
        return RankEpoch(
            seconds=self.seconds,
            sum_of_steps_seconds=sum(self.step_seconds),
            median_step_seconds=statistics.median(self.step_seconds),
            data_wait_seconds=self.data_wait_seconds,
            mean_loss=self.losses.double().mean().item(),
            loss_error=self.losses.double().std(correction=0).item() / len(self.losses) ** 0.5,
            tokens=self.tokens,
            segments=segments.of_steps(self.step_seconds),
        )
