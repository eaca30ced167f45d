"""The training loop that the recommendation prints runs, and makes a plain loop's updates."""

import json
import re
import socket
import sys

import pytest
from support.project import Project
from support.user_files import write_model

RECURRENT = """
class network(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(16, 16), nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4))

    def forward(self, x):
        return self.head(x + self.rnn(x[None])[0][0])
"""
RECIPE = "batch_size=48, epochs=1, clip_norm=0.3, optimizer=lambda w: torch.optim.SGD(w, lr=0.5)"
RECIPE += ", tp_plan={'head.0': 'colwise', 'head.1': 'rowwise'}"

# A user's script under torchrun, less the time that each rank would take to import.
PROLOGUE = """
import collections, json, os, deepspeed, lightning
deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
rank = str(int(os.fork() == 0))
os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
import net
from net import *
make_optimizer, dataset, epochs = workload.optimizer, dataset(), 2

def make_model():
    made = net.network()
    made.head[0].register_forward_pre_hook(lambda *_: calls.append(None))
    made.head[1].register_forward_hook(lambda _, __, output: dtypes.add(str(output.dtype)))
    return made

def loss(model, batch):
    seen.append(batch)
    return net.loss(model, batch)

def judge(name, parts):
    torch.distributed.all_gather_object(both := [None, None], seen)
    if "tp" in name:
        assert all(a[0].equal(b[0]) for a, b in zip(*both))
        del both[1]
    found = {"passes": len(calls) / len(seen), "dtypes": list(dtypes)}
    found["loss"] = float(net.loss(model, (inputs, targets)))
    torch.manual_seed(0)
    plain, taken = net.network(), []
    optimizer, found["starting loss"] = make_optimizer(plain.parameters()), float(
        net.loss(plain, (inputs, targets)))
    for first in range(0, len(seen), parts):
        batches = [batch for own in both for batch in own[first : first + parts]]
        taken.append(step := [torch.cat(column) for column in zip(*batches)])
        net.loss(plain, step).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    found["plain loss"] = float(net.loss(plain, (inputs, targets)))
    found["steps"] = len(taken)
    found["first epoch"] = len(torch.cat([x for x, _ in taken[:5]]).unique(dim=0))
    if RANK == 0:
        print("FOUND", json.dumps({name: found}))
"""

CASES = {
    "ddp": {"strategy": "ddp", "grad_accum": 3},
    "ddp in fp16": {"strategy": "ddp", "precision": "fp16"},
    "fsdp": {"strategy": "fsdp", "grad_accum": 3, "activation_checkpointing": True},
    "hsdp in bf16": {"strategy": "hsdp", "precision": "bf16"},
    "tp": {"strategy": "tp"},
    "fsdp_tp": {"strategy": "fsdp_tp", "grad_accum": 3},
    "zero3": {"strategy": "deepspeed_zero3", "grad_accum": 3},
    "zero2 in fp16": {"strategy": "deepspeed_zero2", "precision": "fp16", "grad_accum": 3},
}


@pytest.fixture(scope="module")
def found(rig, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("script"))
    model, script = write_model(project.path, "net", RECURRENT, RECIPE), PROLOGUE
    for name, settings in CASES.items():
        script += "torch.seed()\nseen, calls, dtypes = [], [], set()\n"
        script += rig.runner(model, **settings)._timed_run(1, 1, audits=False)[0].setup_code
        script += f"\njudge({name!r}, {settings.get('grad_accum', 1)})\n"
    (project.path / "own.py").write_text(script + "torch.distributed.destroy_process_group()")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, port = free.getsockname()
    env = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    run = project.run(sys.executable, "own.py", OMP_NUM_THREADS="1", **env)
    assert run.returncode == 0
    lines = map(json.loads, re.findall("FOUND (.*)", run.stdout))
    return {name: figures for line in lines for name, figures in line.items()}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_a_plain_loop_on_the_same_batches(found, name):
    settings, figures = CASES[name], found[name]
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(settings.get("precision"), "float32")
    assert (figures["steps"], figures["first epoch"]) == (2 * 5, 5 * 48)
    assert figures["dtypes"] == [f"torch.{dtype}"]
    assert figures["passes"] == 1 + settings.get("activation_checkpointing", False)
    tolerance = 1e-5 if dtype == "float32" else 0.01
    assert figures["loss"] == pytest.approx(figures["plain loss"], rel=tolerance)
    assert figures["loss"] < 0.8 * figures["starting loss"]
