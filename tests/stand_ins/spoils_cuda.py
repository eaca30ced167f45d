"""Stands in for a library that starts CUDA as it is imported, which no later fork can then use."""

import torch


def device_count():
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


torch.cuda.device_count = device_count
