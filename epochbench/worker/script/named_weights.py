"""A script's weights by name, as its optimizers hold them without one."""

from collections.abc import Iterator

from torch import Tensor, nn

from epochbench.accelerator.torch_private import WRAPPERS, whole
from epochbench.worker.script.events import Update


class Names(dict[int, str]):
    """By a weight's id. With several models, each name ends with its model's number."""

    def __init__(self, models: list[nn.Module]) -> None:
        for number, model in enumerate(models, start=1):
            for name, weight in model.named_parameters():
                plain = ".".join(part for part in name.split(".") if part not in WRAPPERS)
                self.setdefault(id(weight), plain if number == 1 else f"{plain} of model {number}")

    def __missing__(self, key: int) -> str:
        return self.setdefault(key, f"parameter {len(self) + 1}")


def replicated_weights(update: Update, names: Names) -> Iterator[tuple[str, Tensor]]:
    for weight in update.weights:
        if not update.is_partitioned(weight):
            yield names[id(weight)], whole(weight)
