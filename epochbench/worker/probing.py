"""Runs a few batches through the model in one process, to learn what its passes do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.engines.objective import Objective
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case
from epochbench.worker import group, loading
from epochbench.worker.data.batches import open_batches
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.estimate.fake import Faked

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
