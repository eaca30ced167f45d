"""Evaluates the trained model over all ranks, each sample once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from epochbench import tasks
from epochbench.accelerator import torch_private
from epochbench.errors import InputError
from epochbench.results.result import Evaluation
from epochbench.worker import loading
from epochbench.worker.data.batches import open_batches
from epochbench.worker.rank import Rank

_GEOMETRIC = "perplexity"  # the exponential of a mean


def running_statistics(rank: Rank) -> list[tuple[Tensor, Tensor]]:
    """Batch norm's buffers, each with rank 0's values: those that a checkpoint would hold."""
    modules = rank.strategy.objective.modules()
    norms = (module for module in modules if isinstance(module, torch_private.BatchNorm))
    buffers = (buffer for norm in norms for buffer in norm.buffers())
    return [(buffer, rank.group.of_rank_zero(buffer.cpu())) for buffer in buffers]


@torch.no_grad()
def evaluate(rank: Rank, data: tasks.Data, statistics: list[tuple[Tensor, Tensor]]) -> Evaluation:
    """Runs last, so that a fault in evaluation cannot cost the case its measured time."""
    for buffer, values in statistics:
        buffer.copy_(values)
    rank.strategy.objective.begin_evaluation()
    terms = []
    problem = None
    try:
        with loading.blaming(rank.case.model.path, "evaluating"):
            terms = list(_terms(rank, data))
    except InputError as error:
        problem = str(error)
    problem = rank.group.first(problem)
    if problem:
        return Evaluation(reason=problem)
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, float] = defaultdict(float)
    by_rank = rank.group.gather(terms, list[tuple[str, float, float]])
    for name, total, count in itertools.chain(*rank.case.layout.one_per_batch(by_rank)):
        totals[name] += total
        counts[name] += count
    means = {name: total / counts[name] for name, total in totals.items()}
    if _GEOMETRIC in means:
        means[_GEOMETRIC] = math.exp(means[_GEOMETRIC])
    return Evaluation(values=means)


def _terms(rank: Rank, data: tasks.Data) -> Iterator[tuple[str, float, float]]:
    """Each batch's total and count, for each name."""
    case = rank.case
    workload = rank.workload
    ranks = case.layout.dp_size
    loading.seed_everything(0)
    source = open_batches(data, workload.eval_dataset, workload, rank.accelerator)
    rows = torch.arange(data.samples).split(case.global_batch // case.batch_parts)
    own_rows = rows[case.layout.dp_rank(rank.info.rank) :: ranks]
    # A sharded model needs every rank in every forward pass, so some ranks get a filler batch.
    fillers = math.ceil(len(rows) / ranks) - len(own_rows)
    padded = list(own_rows) + [rows[0]] * fillers
    batches = (
        batch
        for _, same_size in itertools.groupby(padded, len)
        for batch in source.read(torch.stack(list(same_size)))
    )
    for number, batch in enumerate(batches):
        outputs = rank.strategy.objective(batch)
        rank.heartbeat.tick()
        if number < len(own_rows):
            yield from _weighted(outputs, len(own_rows[number]))


def _weighted(outputs: Any, samples: int) -> Iterator[tuple[str, float, float]]:
    advice = 'It must return each name\'s mean over the batch, such as {"accuracy": 0.9}.'
    if not (isinstance(outputs, Mapping) and outputs):
        raise InputError(f"evaluate() returned a {type(outputs).__name__} with no names. {advice}")
    for name, value in outputs.items():
        try:
            mean, count = map(float, value if isinstance(value, tuple) else (value, samples))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"evaluate() gave no single number for {name}. {advice}") from None
        if count:
            yield str(name), (math.log(mean) if name == _GEOMETRIC else mean) * count, count
