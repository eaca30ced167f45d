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

Term = tuple[str, float, float]  # a name, with its total and count over a batch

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
    terms: list[Term] = []
    by_batch = _terms(rank, data)
    is_done = False
    # The ranks agree after each batch. One that went on alone would wait for one that has failed.
    while not is_done:
        problem = None
        try:
            with loading.blaming(rank.case.model.path, "evaluating"):
                of_batch = next(by_batch, None)
            terms += of_batch or []
            is_done = of_batch is None
        except InputError as error:
            problem = str(error)
        problem = rank.group.first(problem)
        if problem:
            return Evaluation(reason=problem)
    totals: defaultdict[str, float] = defaultdict(float)
    counts: defaultdict[str, float] = defaultdict(float)
    layout = rank.case.layout
    of_last_stage = rank.group.gather(terms, list[Term])[-layout.ranks_per_stage :]
    for name, total, count in itertools.chain(*layout.one_per_batch(of_last_stage)):
        totals[name] += total
        counts[name] += count
    means = {name: total / counts[name] for name, total in totals.items()}
    if _GEOMETRIC in means:
        means[_GEOMETRIC] = math.exp(means[_GEOMETRIC])
    return Evaluation(values=means)


def _terms(rank: Rank, data: tasks.Data) -> Iterator[list[Term]]:
    """For each batch. All ranks have as many."""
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
        outputs = rank.strategy.evaluate(batch)
        rank.heartbeat.tick()
        counts = number < len(own_rows) and case.layout.has_loss(rank.info.rank)
        yield list(_weighted(outputs, len(own_rows[number]))) if counts else []


def _weighted(outputs: Any, samples: int) -> Iterator[Term]:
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
