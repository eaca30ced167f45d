"""Runs a few batches through the model in one process, to learn what its passes do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.engines.objective import Objective
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case
from epochbench.worker import group, loading
from epochbench.worker.data.batches import open_batches
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.memory.fake import Faked
from epochbench.worker.verify.passes import plain_name

_BATCHES = 8


@contextmanager
def model_and_batches(
    task: tasks.RankTask, case: Case, heartbeat: Heartbeat, *, is_fake: bool = False
) -> Iterator[tuple[Objective, Iterator[Any]]]:
    data = task.data
    accelerator = accelerator_for(task.rank_info)
    accelerator.claim(case.precision)
    group.become_alone(accelerator)
    workload = loading.load_workload(case.model.path, case.context)
    accelerator.stop_tuning()
    indices = Sampler(case, data.samples, 0, is_stream=data.is_stream).epoch(0).flatten(0, 1)
    loading.seed_everything(0)
    source = open_batches(data, workload.dataset, workload, accelerator)

    def batches() -> Iterator[Any]:
        for batch in source.read(indices[:_BATCHES]):
            yield batch
            heartbeat.tick()

    loading.seed_everything(case.seed)
    if not is_fake:
        yield Objective(workload, case).to(accelerator.device), batches()
        return
    faked = Faked(workload)
    real_batches = list(batches())
    with faked.running(case):
        yield Objective(faked.workload, case), map(faked.batch, real_batches)


def find_branches(task: tasks.FindBranches, heartbeat: Heartbeat) -> tasks.Branches:
    """The modules with weights that run for some batches and not for others."""
    ran: list[set[str]] = []  # the modules' names, for each batch
    with model_and_batches(task, task.case, heartbeat) as (model, batches), torch.no_grad():
        for name, module in model.named_modules():
            if any(weight.requires_grad for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda *_, name=name: ran[-1].add(name))
        for batch in batches:
            ran.append(set())
            model(batch)
    sometimes = set.union(*ran) - set.intersection(*ran)
    return tasks.Branches(modules=tuple(sorted(map(plain_name, sometimes))))
