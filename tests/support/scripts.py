"""Runs the scripts in tests/scripts/ through a rig."""

from support.machine import ROOT

FOLDER = ROOT / "tests/scripts"
STEPS = 10
# Each has a batch of 16 on a device, in one part or two.
ENGINES = {
    "plain.py": "DDP",
    "with_fsdp2.py": "FSDP2",
    "with_deepspeed.py 2": "DeepSpeed",
    "with_deepspeed.py 3": "DeepSpeed",
    "with_fabric.py": "Fabric with DDP",
    "with_lightning.py {out}": "Lightning's Trainer with DDP",
    "with_trainer.py {out}": "transformers' Trainer with DDP",
    "with_accelerate.py": "Accelerate with DDP",
    "gan.py": "DDP",
}
# They import only torch.
FORKED = "plain.py", "feeding.py", "objectives.py", "sharding.py", "slow_script.py"
PREAMBLE = "import os, subprocess, sys, torch; from pathlib import Path"
TRAINING = """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""
DISTRIBUTED_TRAINING = """
from torch.utils.data import DataLoader, DistributedSampler
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(640, 4)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(data, 8, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


def alone(rig, command):
    return rig.script(f"{FOLDER}/{command}", "1x1", steps=STEPS).train()


def on_two(rig, command, baseline=None):
    baseline = baseline or alone(rig, command)
    return rig.script(f"{FOLDER}/{command}", "1x2", baseline, steps=STEPS).train()


def line_of(comment):
    lines = (FOLDER / "plain.py").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, start=1) if line.endswith(f"# {comment}"))
    return f"plain.py, line {number}"
