"""Importing this in an agent does once what every rank's set-up would do again.

torch and Fabric each read the entry points of all installed packages, which is slow on a shared
file system.
"""

import importlib

import torch.distributed as dist

from epochbench.accelerator import torch_private
from epochbench.engines import fabric_private

for _module in torch_private.LAZY_IMPORTS:
    importlib.import_module(_module)
fabric_private.find_callback_factories()
# Naming a backend makes torch look it up and register it. No process group is made.
dist.BackendConfig(dist.Backend("cpu:gloo,cuda:nccl" if dist.is_nccl_available() else "gloo"))
