"""The task that the scripts in this folder train. Like them, it knows nothing of epochbench."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
KIND = "cuda" if torch.cuda.is_available() else "cpu"
DEVICE = torch.device(KIND, int(os.environ["LOCAL_RANK"]) if KIND == "cuda" else None)
LAYOUT = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "accelerator": KIND}


def join():
    if KIND == "cuda":
        torch.cuda.set_device(DEVICE)
    torch.distributed.init_process_group("nccl" if KIND == "cuda" else "gloo")


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))


def dataset(size=256, seed=0):
    inputs = torch.randn(size, 16, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))
