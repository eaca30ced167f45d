"""Stands in for a GPU in exclusive mode, which the first process to ask holds until it ends."""

import fcntl
import os
import time

import torch


def device_count():
    try:
        fcntl.flock(os.open("gpu", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError(
            "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
        ) from None
    time.sleep(0.5)
    return 0


torch.cuda.device_count = device_count
