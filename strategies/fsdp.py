"""FSDP2, sharded over all ranks."""

from epochbench.engines.fsdp import FSDP

strategy = FSDP
