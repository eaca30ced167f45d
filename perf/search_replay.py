"""The search of `--strategy auto`, replayed on a table of H100 runs.

The runs are from The Ultra-Scale Playbook (Hugging Face, 2025, Apache-2.0). They were made with
Nanotron, so textbook arithmetic stands in for the planner's estimates. The table is
search/h100-layouts.csv in the folder that EPOCHBENCH_REFERENCE_DATA names.
"""

import csv
import math
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from epochbench.plan.options import Options
from epochbench.runner.auto import search
from epochbench.runner.auto.search import Candidate, Outcome, Trait

GLOBAL_BATCH = 256
TOKENS = 4096
CAPACITY_GB = 80
FLOPS = 0.4 * 989e12  # an H100 in bf16, at an MFU of 40%
BYTES_PER_SECOND_IN_NODE = 300e9
BYTES_PER_SECOND_ACROSS_NODES = 25e9
LATENCY_SECONDS = 30e-6
LAUNCH_SECONDS = 2e-3  # the host needs this long for a layer's kernels
VOCABULARY = 131_072


class Layout(NamedTuple):
    dp: int
    tp: int
    pp: int
    micro_batch: int
    grad_accum: int
    zero: int


Table = Mapping[Layout, Outcome]


def read(path: Path) -> dict[tuple[float, int], Table]:
    """By the model's size and the nodes. A repeated layout counts once, at its best."""
    tables: defaultdict[tuple[float, int], dict[Layout, Outcome]] = defaultdict(dict)
    for row in csv.DictReader(path.read_text().splitlines()):
        if int(row["global_batch"]) != GLOBAL_BATCH:
            continue
        layout = Layout(*(int(row[name]) for name in Layout._fields))
        outcome = Outcome(str(layout), "oom")  # the table does not tell it from other failures
        if row["status"] == "ok":
            memory_share = float(row["memory_gb"]) / CAPACITY_GB
            outcome = Outcome(str(layout), "ok", float(row["tokens_per_second"]), memory_share)
        table = tables[float(row["model_billions"]), int(row["nodes"])]
        table[layout] = max(outcome, table.get(layout, outcome), key=lambda found: found.speed)
    return dict(tables)


def candidate(billions: float, layout: Layout) -> Candidate:
    """With estimates from the model's size and the layout alone."""
    dp, tp, pp, micro_batch, grad_accum, zero = layout
    weights = billions * 1e9
    width = (weights * 128 / 16) ** (1 / 3)  # weights = 16 x layers x width², layers = width / 128
    layers = width / 128
    own_weights = weights / (tp * pp)
    tokens = micro_batch * TOKENS

    def seconds_to_reduce(size_bytes: float, ranks: int, stride: int) -> float:
        """The ranks of a node that are in the group send over their links side by side."""
        rate = BYTES_PER_SECOND_IN_NODE
        if ranks * stride > 8:
            rate = BYTES_PER_SECOND_ACROSS_NODES * max(1, 8 // stride)
        return 2 * (ranks - 1) / ranks * size_bytes / rate + LATENCY_SECONDS * math.log2(ranks)

    # The last stage sets the pace, as it also has the output layer.
    own_layers = math.ceil(layers / pp)
    layer = max(6 * 16 * width**2 * tokens / tp / FLOPS, LAUNCH_SECONDS)
    layer += 4 * seconds_to_reduce(2 * tokens * width, tp, 1)
    one_pass = own_layers * layer + 6 * VOCABULARY * width * tokens / tp / FLOPS
    step = (grad_accum + pp - 1) * one_pass + seconds_to_reduce(4 * own_weights, dp, tp)
    # Activations by Korthikanti et al. (2022). A first stage holds up to pp micro-batches.
    activations = 34 * tokens * width * layers / pp * min(pp, grad_accum) / tp
    logits = 6 * tokens * VOCABULARY / tp
    state = own_weights * (6 + 12 / (dp if zero else 1))
    sizes = {"dp": dp, "tp": tp, "pp": pp, "micro_batch": micro_batch}
    traits = {name: Trait(size) for name, size in sizes.items()} | {"zero": Trait(str(zero), 0.1)}
    memory_share = (state + activations + logits) / (CAPACITY_GB * 1e9)
    return Candidate(str(layout), traits, 1 / step, memory_share)


def replay(candidates: Sequence[Candidate], table: Table, budget: int) -> tuple[float, int]:
    """The winner's share of the table's best speed, and the trials that it took."""
    results = {outcome.name: outcome for outcome in table.values()}
    outcomes: list[Outcome] = []
    while request := search.next_trial(candidates, outcomes, budget):
        outcomes.append(replace(results[request.name], is_long=request.is_long))
    winner = search.winner(outcomes)
    best = max(outcome.speed for outcome in table.values())
    return results[winner].speed / best if winner else 0, len(outcomes)


def random_trials(table: Table, trials: int) -> float:
    """The exact mean of their best speed, as a share of the table's."""
    speeds = sorted(outcome.speed for outcome in table.values())
    ways = sum(speed * math.comb(slower, trials - 1) for slower, speed in enumerate(speeds))
    return ways / math.comb(len(speeds), trials) / speeds[-1]


def main() -> None:
    folder = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    if not folder:
        sys.exit("Set EPOCHBENCH_REFERENCE_DATA.")
    budget = Options().trials
    shares: defaultdict[str, list[float]] = defaultdict(list)
    for (billions, nodes), table in sorted(read(Path(folder, "search/h100-layouts.csv")).items()):
        candidates = [candidate(billions, layout) for layout in table]
        blind = [replace(one, speed=1, memory_share=None) for one in candidates]
        in_order = sorted((c for c in candidates if (c.memory_share or 0) <= 1), key=_slowness)
        share, trials = replay(candidates, table, budget)
        found = {
            f"the search, with up to {budget} trials": share,
            "the search, with up to 10": replay(candidates, table, 10)[0],
            "the 10 with the best estimates": _best_of(in_order[:10], table),
            f"the search without estimates, with up to {budget}": replay(blind, table, budget)[0],
            "10 random trials": random_trials(table, 10),
        }
        for way, value in found.items():
            shares[way].append(value)
        print(f"  {billions}B on {nodes} nodes: {share:.1%} in {trials} of {len(table)} trials")
    for way, values in shares.items():
        reached = sum(value >= 0.95 for value in values)
        print(
            f"  {way}: median {median(values):.1%}, mean {fmean(values):.1%}, worst "
            f"{min(values):.1%}, 95% or more in {reached} of {len(values)}"
        )


def _slowness(one: Candidate) -> float:
    return 1 / one.speed


def _best_of(candidates: Sequence[Candidate], table: Table) -> float:
    speeds = {outcome.name: outcome.speed for outcome in table.values()}
    return max(speeds[one.name] for one in candidates) / max(speeds.values())
