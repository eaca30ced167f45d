"""A model of your own. Run it with `pytest bench --model examples/my_model.py`."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from epochbench import Workload


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))


def dataset() -> TensorDataset:
    inputs = torch.randn(8192, 64)
    return TensorDataset(inputs, inputs[:, :10].argmax(dim=1))


workload = Workload(
    model=network,
    dataset=dataset,
    loss=lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
    batch_size=64,
)
