"""A LightningModule as a workload: `pytest bench --model examples/lightning_module.py`."""

from functools import partial

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from epochbench import Workload


class Classifier(LightningModule):
    """As it would be for Lightning's Trainer."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        return {"accuracy": (self.layers(batch[0]).argmax(1) == batch[1]).float().mean()}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


inputs = torch.randn(5_000, 64)
labels = inputs[:, :10].argmax(dim=1)

workload = Workload(
    model=Classifier,
    dataset=lambda: TensorDataset(inputs[:4_096], labels[:4_096]),
    loss=lambda model, batch: model.training_step(batch, 0),
    batch_size=64,
    optimizer=partial(torch.optim.AdamW, lr=3e-3),  # configure_optimizers is not called
    eval_dataset=lambda: TensorDataset(inputs[4_096:], labels[4_096:]),
    evaluate=lambda model, batch: model.validation_step(batch, 0),
)
