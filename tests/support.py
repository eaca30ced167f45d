"""Ways to drive the real product: through pytest in a folder of its own, or its launcher."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from typer.testing import CliRunner

from epochbench import Context, scaffold
from epochbench.cli import app
from epochbench.launch import tasks
from epochbench.launch.inspector import Inspector
from epochbench.launch.launcher import Launcher
from epochbench.launch.ranks import Ranks
from epochbench.plan.allocation import Allocation
from epochbench.plan.case import Case, Recipe
from epochbench.plan.hardware import Gpu, Survey
from epochbench.plan.source import find_model, find_strategy
from epochbench.plan.topology import Topology
from epochbench.results import outcome, storage
from epochbench.results.result import RankEpoch, Result, Run, Verification

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
HAS_SLURM = os.geteuid() == 0 and all(
    shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    for tool in ("slurmctld", "slurmd", "srun", "munged", "ip")
)
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

STEADY = [[0.99], [1.0], [1.01]]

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
    if model.training:  # the equivalence check runs in eval mode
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


T4, A100 = ("fp32", "fp16"), ("fp32", "fp16", "tf32", "bf16")


def survey(host="a", cores=range(8), gpus=(), precisions=A100, **more):
    cards = [
        Gpu(index=i, uuid=f"{host}{uuid}", name="Card", memory_bytes=1, precisions=precisions)
        for i, uuid in enumerate(gpus)
    ]
    plain = {"kernel_id": host, "core_limit": None, "gpu_problem": None} | more
    return Survey(
        host=host,
        cpu="Chip",
        cpu_precisions=("fp32",),
        core_ids=tuple(cores),
        memory_bytes=1,
        gpus=tuple(cards),
        software={},
        **plain,
    )


def allocation(*surveys, tasks=1):
    return Allocation(dict(enumerate(surveys)), tasks)


def make_case(model="mnist_rnn", strategy="ddp", topology="1x2", recipe=None, **settings):
    recipe = recipe or Recipe(
        batch_size=64,
        epochs=3,
        loader_workers=0,
        clip_norm=None,
        loss_rel_tolerance=0.25,
        loss_abs_tolerance=0.1,
        takes_context=True,
        file_digest="0",
    )
    defaults = {
        "device": "cpu",
        "epochs": recipe.epochs,
        "preset": "quick",
        "batch": recipe.batch_size,
        "batch_mode": "global",
        "threads": 1,
    }
    return Case(
        model=find_model(model),
        strategy=find_strategy(strategy),
        topology=Topology.parse("1x1" if strategy == "single" else topology),
        recipe=recipe,
        **defaults | settings,
    )


def make_result(case=None, epoch_seconds=((1.0,),), sensors=(), **more):
    """A written result, with one row of `epoch_seconds` for each repeat."""

    def run(times):
        fixed = {"median_step_seconds": 0.01, "data_wait_seconds": 0, "mean_loss": 0.5}
        return Run(
            startup_seconds=1,
            starting_loss=2,
            epochs=[RankEpoch(seconds=t, sum_of_steps_seconds=t, **fixed) for t in times],
            rank_peak_memory_bytes=[2**30],
            cpu_seconds=1,
            sensors=sensors,
        )

    known = {
        "data_id": "written",
        "dataset_size": 6400,
        "hosts": ["a"],
        "hardware": "Chip, 1 thread",
        "oversubscribed": False,
        "verification": Verification(verdict="verified"),
        "check_seconds": 0,
    }
    return Result(case=case or make_case(), runs=map(run, epoch_seconds), **known | more)


def cli(*arguments):
    """Run an `epochbench` command in this process, which lets its InputError through."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def timed(strategy, topology, seconds, repeats=STEADY, case=(), **more):
    times = [[seconds * factor for factor in run] for run in repeats]
    return make_result(make_case(strategy=strategy, topology=topology, **dict(case)), times, **more)


def save(name, *results, unmeasured=(), **changes):
    """A saved run of written results, the first of which is the baseline."""
    benchmarks = [
        {
            "group": result.work,
            "param": result.case.id,
            "stats": {"data": [epoch.seconds for epoch in result.epochs]},
            "extra_info": outcome.extra_info(outcome.Measured(result, results[0])) | changes,
        }
        for result in results
    ]
    section = {"schema": 1, "unmeasured": list(map(outcome.unmeasured_info, unmeasured))}
    document = {"machine_info": {}, "benchmarks": benchmarks, "epochbench": section}
    folder = Path(".benchmarks/any")
    return storage.save_as_next(folder, name, storage.strict_json(document))


def prose(*arguments):
    return " ".join(cli(*arguments).stdout.split())


def reference_data(name):
    folder = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"EPOCHBENCH_REFERENCE_DATA has no {name}")
    return (Path(folder) / name).resolve()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.1)
    return value


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


@dataclass
class Saved:
    path: Path

    def __post_init__(self):
        self.json = json.loads(self.path.read_text(), parse_constant=refuse_constant)
        self.benchmarks = self.json["benchmarks"]
        self.unmeasured = self.json["epochbench"]["unmeasured"]

    def benchmark(self, prefix):
        (found,) = [b for b in self.benchmarks if b["param"].startswith(prefix)]
        return found

    def __getitem__(self, prefix):
        """The extra_info, or the unmeasured entry, of the one case whose id starts so."""
        entries = [*((b["param"], b["extra_info"]) for b in self.benchmarks)]
        entries += [(entry["id"], entry) for entry in self.unmeasured]
        (found,) = [entry for name, entry in entries if name.startswith(prefix)]
        return found


class Project:
    """A folder as `epochbench init` writes it."""

    def __init__(self, path, env=()):
        self.path = path
        list(scaffold.init(path))
        self.token = uuid.uuid4().hex
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "SLURM_"))}
        self.env |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "",
            "COLUMNS": "200",
            "TEST_TOKEN": self.token,
        }
        self.env.update(env)

    def start(self, *command, **env):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.path,
            env=self.env | env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run(self, *command, **env):
        return finish(self.start(*command, **env))

    def bench(self, *arguments, **env):
        return self.run("pytest", "bench", *arguments, **env)

    def model(self, name, extra="", fields=""):
        return write_model(self.path, name, extra, fields)

    def saved_files(self, name="*"):
        return sorted(self.path.glob(f".benchmarks/*/*_{name}.json"))

    def saved(self, name):
        (path,) = self.saved_files(name)
        return Saved(path)

    def processes(self):
        """Everything alive that this project's commands started."""
        found = psutil.process_iter(["environ", "status", "cwd"])
        return [
            process
            for process in found
            if (
                (process.info["environ"] or {}).get("TEST_TOKEN") == self.token
                or process.info["cwd"] == str(self.path)
            )
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]


def finish(process, seconds=600):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    print(output)
    return subprocess.CompletedProcess(process.args, process.returncode, output)


class Rig:
    """The launcher without pytest around it, so that many cases share one import of torch."""

    def __init__(self, folder, device):
        self.folder = folder
        self.device = device
        self.launcher = Launcher(None, folder)
        self.launcher.survey([device])
        self.inspector = Inspector(self.launcher)

    def train(self, *arguments, **settings):
        return self.ranks(*arguments, **settings).train()

    def ranks(self, model, strategy="ddp", topology="1x2", **settings):
        launcher, device = self.launcher, self.device
        context = Context(preset=settings.get("preset", "quick"), data=settings.get("data"))
        recipe = self.inspector.recipe(find_model(model), context, device)
        case = make_case(model, strategy, topology, recipe, device=device, **settings)
        review = self.inspector.review(case.strategy, [case])
        if reason := review.skip_reasons[0]:
            pytest.skip(reason)
        self.inspector.preload([case.strategy])
        case = case.model_copy(update={"one_process": review.one_process})
        folder = self.folder / uuid.uuid4().hex
        folder.mkdir()
        task = tasks.PrepareData(case=case, file=folder / "data.pt")
        data = launcher.run_alone(task, tasks.Data, device, doing="prepare the data")
        return Ranks(
            launcher, case, data, folder=folder, scratch=folder, timeout=300, on_progress=Mock()
        )
