"""Sets the learning rates that a workload's schedule asks for."""

from torch.optim import Optimizer

from epochbench.workload import Workload


class Schedule:
    def __init__(self, optimizer: Optimizer, workload: Workload, epochs: int) -> None:
        self._rates = rates_of(optimizer)
        self._factor = workload.schedule
        self._epochs = epochs

    def follow(self, optimizer: Optimizer, epochs_done: float | None) -> bool:
        """`epochs_done=None` sets every rate to 0. Returns whether any rate was to be set."""
        if epochs_done is None:
            factor = 0.0
        elif self._factor:
            factor = self._factor(epochs_done, self._epochs)
        else:
            return False
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            if rate:
                group["lr"] = rate * factor
        return True


def rates_of(optimizer: Optimizer) -> list[float]:
    """Each parameter group's learning rate, or 0 where the optimizer chooses the rate itself."""
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
