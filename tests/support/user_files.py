"""Model and strategy files, as a user would write them."""

import textwrap

# A small classifier. `extra` may redefine any part, and `hook` runs in every forward pass.
MODEL = """
import os, signal, time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, TensorDataset

from epochbench import Workload

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
inputs = torch.randn(256, 16)
targets = inputs[:, :4].argmax(1)
steps = 0

def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

def dataset():
    return TensorDataset(inputs, targets)

def hook(step):
    pass

def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])

{extra}

def hooked_loss(model, batch):
    global steps
    steps += 1
    if model.training:  # the check takes 6 such passes, and then probes the loss in eval mode
        hook(steps)
    return loss(model, batch)

workload = Workload(**dict(
    dict(model=network, dataset=dataset, loss=hooked_loss, batch_size=32, epochs=2,
         optimizer=lambda weights: torch.optim.Adam(weights, lr=0.02)),
    {fields}
))
"""


# Holds the ddp case at its ninth step for as long as the file `hold` exists.
HOLDS = """
def hook(step):
    if WORLD > 1 and step == 9:
        Path(f"reached{RANK}").write_text(str(os.getpid()))
        while Path("hold").exists():
            time.sleep(0.05)
"""


def on_rank_one(action):
    return f"def hook(step):\n    if RANK == 1 and step == 9:\n        {action}"


def write_model(folder, name, extra="", fields=""):
    path = folder / f"{name}.py"
    path.write_text(MODEL.format(extra=textwrap.dedent(extra), fields=fields))
    return str(path)


def write_strategy(folder, name, body, base="DDP"):
    module = {"DDP": "ddp", "FSDP": "fsdp", "Zero": "zero"}[base]
    path = folder / f"{name}.py"
    path.write_text(
        f"import time, torch\nfrom epochbench.engines.{module} import {base}\n"
        f"class strategy({base}):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    )
    return str(path)
