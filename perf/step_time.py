"""epochbench's loop against a bare one, and against the usual script with torchvision's loader.

A machine's speed drifts by more than the 2% in question. So both loops live in the same
processes, and take turns of a few steps. A run's first steps cost more than its later ones, as the
split into parts samples them more often, so both are measured.
"""

import gzip
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.multiprocessing.spawn import start_processes
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from epochbench import tasks
from epochbench.datasets import mnist
from epochbench.launch import heartbeat
from epochbench.plan.case import Case
from epochbench.plan.layout import RankInfo
from epochbench.plan.source import find_model, find_strategy
from epochbench.plan.topology import Topology
from epochbench.worker import inspection
from epochbench.worker.data import prepare
from epochbench.worker.loop import Loop
from epochbench.worker.rank import Rank, start
from epochbench.worker.split import Splitter
from epochbench.worker.telemetry import cores, sensors
from epochbench.worker.training import WorkloadTraining
from epochbench.workload import Context
from perf.common import scratch, show_mean

IMAGES = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
STEPS_A_TURN = 20
TURNS_A_RUN = 140  # the standard preset's three epochs

Batches = Callable[[Rank, tasks.Data, Path], Iterator[Any]]


def prepared_tensors(rank: Rank, data: tasks.Data, _: Path) -> Iterator[Any]:
    assert data.file
    images, labels = torch.load(data.file, mmap=True, weights_only=True)
    for rows in itertools.cycle(rank.sampler.epoch(1).flatten(0, 1)):
        yield mnist.normalised(images.index_select(0, rows)), labels.index_select(0, rows)


def torchvisions_loader(rank: Rank, _: tasks.Data, folder: Path) -> Iterator[Any]:
    (raw := folder / "FashionMNIST/raw").mkdir(parents=True)
    for file in IMAGES.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    prepare_image = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.31)])
    images = datasets.FashionMNIST(folder, transform=prepare_image)
    while True:
        for batch, labels in DataLoader(images, rank.case.batch, shuffle=True, drop_last=True):
            yield batch.squeeze(1), labels


def without_hooks(when: str) -> Any:
    """The counters hook every optimizer of the process, and the bare loop must not pay for them."""
    return patch.dict(f"torch.optim.optimizer._global_optimizer_{when}_hooks", clear=True)


def plain_turn(rank: Rank, batches: Iterator[Any]) -> Callable[[], float]:
    model = rank.workload.model()
    if rank.info.ranks > 1:
        model = DistributedDataParallel(model)
    optimizer = rank.workload.optimizer(list(model.parameters()))

    def turn() -> float:
        with without_hooks("pre"), without_hooks("post"):
            rank.group.barrier()
            began = time.perf_counter()
            for images, labels in itertools.islice(batches, STEPS_A_TURN):
                optimizer.zero_grad()
                cross_entropy(model(images), labels).backward()
                optimizer.step()
            return time.perf_counter() - began

    return turn


def our_turns(rank: Rank, folder: Path) -> dict[str, Callable[[], float]]:
    # Files stand in for RAPL, so that the sampler runs on a machine without sensors too.
    (zone := folder / f"rapl{rank.info.rank}/intel-rapl:0").mkdir(parents=True)
    for name, content in {"name": "package-0", "max_energy_range_uj": 9, "energy_uj": 0}.items():
        (zone / name).write_text(str(content))
    sensors.POWERCAP = zone.parent
    telemetry = sensors.Sensors((), cpu_packages=True)
    loop = Loop(WorkloadTraining(rank))
    turns = itertools.cycle(rank.sampler.epoch(1).split(STEPS_A_TURN)[:-1])

    def runs_of(length: int) -> Iterator[float]:
        while True:
            splitter = Splitter(loop.training, spans_nodes=False)
            for _ in range(length):
                yield loop.run(next(turns), 1, [telemetry.window(), splitter.window()]).seconds

    return {
        "a standard run": partial(next, runs_of(TURNS_A_RUN)),
        f"a run's first {STEPS_A_TURN} steps": partial(next, runs_of(1)),
    }


def compete(number: int, jobs: list[tasks.Train], batches: Batches, rounds: int) -> None:
    task = jobs[number]
    with start(task, new_heartbeat()) as rank:
        ours = our_turns(rank, task.board)
        turns = ours | {"plain": plain_turn(rank, batches(rank, task.data, task.board))}
        orders = itertools.islice(itertools.cycle(itertools.permutations(turns)), rounds + 2)
        times = [{name: rank.group.largest(turns[name]()) for name in order} for order in orders]
    del times[:2]
    for name in ours if number == 0 else ():
        step_ms = median(each[name] for each in times) / STEPS_A_TURN * 1e3
        what = f"{task.case.strategy.name}, {step_ms:.1f} ms a step in {name}"
        ratios = [each[name] / each["plain"] for each in times]
        if batches is prepared_tensors:
            show_mean(f"{what}, over a bare loop", ratios)
        else:
            show_mean(f"{what}, faster than usual", [1 / ratio for ratio in ratios])


def new_heartbeat() -> heartbeat.Heartbeat:
    os.ftruncate(fd := os.memfd_create("heartbeat"), heartbeat.SIZE_BYTES)
    return heartbeat.Heartbeat(fd)


def jobs_for(strategy: str, ranks: int, folder: Path) -> list[tasks.Train]:
    model, context = find_model("mnist_rnn"), Context(preset="standard", data=IMAGES)
    reading = inspection.read_model(tasks.ReadModel(model=model, context=context), new_heartbeat())
    case = Case(
        model=model,
        strategy=find_strategy(strategy),
        device="cpu",
        topology=Topology(nodes=1, per_node=ranks),
        epochs=1,
        preset="standard",
        recipe=reading.recipe,
        batch=reading.recipe.batch_size,
        batch_mode="per-device",
        threads=1,
        data=IMAGES,
    )
    data = prepare.prepare(tasks.PrepareData(case=case, file=folder / "data.pt"), new_heartbeat())
    with socket.create_server(("127.0.0.1", 0)) as free:
        address, port = free.getsockname()
    alike: dict[str, Any] = {"ranks": ranks, "device": "cpu", "gpus": (), "gpu_uuids": ()}
    alike |= {"threads": 1, "address": address, "port": port}
    rank_infos = [
        RankInfo(rank=rank, local_rank=rank, cores=cores.usable()[rank : rank + 1], **alike)
        for rank in range(ranks)
    ]
    return [
        tasks.Train(case=case, data=data, rank_info=rank_info, board=folder)
        for rank_info in rank_infos
    ]


def main() -> None:
    contests: list[tuple[str, int, Batches, int]] = [
        ("single", 1, prepared_tensors, 2 * TURNS_A_RUN),
        ("ddp", 2, prepared_tensors, 2 * TURNS_A_RUN),
        ("single", 1, torchvisions_loader, 47),  # an epoch
    ]
    for strategy, ranks, batches, rounds in contests:
        with scratch() as folder:
            start_processes(compete, (jobs_for(strategy, ranks, folder), batches, rounds), ranks)
