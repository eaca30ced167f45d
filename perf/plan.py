"""`epochbench plan` against published runs on real GPUs, and the time and memory that it takes.

EPOCHBENCH_REFERENCE_DATA names the folder with memory/a100-fine-tuning.csv and
throughput/mpt-fsdp.csv. Without it, only the last part runs.
"""

import csv
import math
import os
import resource
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from scipy.optimize import least_squares
from transformers import AutoConfig

from epochbench import tasks
from epochbench.plan import cards, speed
from epochbench.plan.options import Options
from epochbench.planner import local
from perf.common import BIN, scratch, seconds_of, show

Published = Mapping[str, str]  # a row of a table

_LONGEST_SEQUENCE = 65_536
_IMPORTS = "import torch, transformers.modeling_utils"
_LLAMA_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
LLAMAS = {"1 billion": (2048, 5632, 22, 32), "70 billion": (8192, 28672, 80, 64)}


class Run(NamedTuple):
    model: str
    card: cards.Card
    load: speed.Load
    step_seconds: float  # as published

    def ratio(self, fit: speed.Efficiency) -> float:
        """The published rate over the estimated one."""
        return speed.step_seconds(self.load, self.card, "bf16", fit) / self.step_seconds


def read(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def topology(devices: int) -> str:
    return f"{max(1, devices // 8)}x{min(8, devices)}"


def estimated(planner: local.Planner, typed: Mapping[str, object]) -> tuple[tasks.Estimate, float]:
    """With the tokens of a step."""
    (row,) = planner.rows(planner.cases(Options.read(typed.get).settings))
    assert row.estimate, row.reason
    assert row.estimate.tokens_per_sample
    return row.estimate, row.case.global_batch * row.estimate.tokens_per_sample


def fine_tuning_options(folder: Path, row: Published) -> dict[str, object]:
    columns = "hidden", "intermediate", "layers", "heads", "kv_heads", "vocab"
    names = *_LLAMA_SIZES, "num_key_value_heads", "vocab_size"
    sizes = {name: int(row[column]) for name, column in zip(names, columns, strict=True)}
    config = AutoConfig.for_model(row["model_type"], **sizes, max_position_embeddings=4096)
    config.save_pretrained(folder / row["model_type"])
    return {
        "--model": f"hf:{folder / row['model_type']}",
        "--strategy": "single" if row["devices"] == "1" else "fsdp",
        "--topology": topology(int(row["devices"])),
        "--batch": row["batch_per_device"],
        "--seq-len": row["seq_len"],
        "--lora": row["lora_rank"] or None,
        "--precision": "bf16-true",
        "--activation-checkpointing": True,
    }


def fine_tuning(folder: Path, rows: Sequence[Published]) -> None:
    with local.opened({}, cards.find("a100-80gb")) as planner:
        found = [estimated(planner, fine_tuning_options(folder, row)) for row in rows]
    shares = []
    for row, (estimate, tokens) in zip(rows, found, strict=True):
        if row["status"] == "ok":
            shares.append(float(row["tokens_per_second"]) * estimate.step_seconds / tokens)
            print(
                f"  {row['method']}, batch {row['batch_per_device']} on {row['devices']}: the peak "
                f"is {estimate.peak_bytes / int(row['peak_allocated_bytes']) - 1:+.1%} off. It ran "
                f"at {shares[-1]:.0%} of the estimated rate"
            )
    pairs = zip(rows, found, strict=True)
    misjudged = sum(estimate.fits != (row["status"] == "ok") for row, (estimate, _) in pairs)
    print(f"  misjudged fits: {misjudged} of {len(rows)}. Median rate: {median(shares):.0%}")


def pretraining_options(folder: Path, row: Published) -> dict[str, object]:
    """MPT has GPT-2's shapes, and transformers' GPT-2 has fused attention as those runs had."""
    columns = {"n_embd": "width", "n_head": "heads", "n_layer": "layers"}
    sizes = {name: int(row[column]) for name, column in columns.items()}
    sizes |= {"vocab_size": int(row["vocabulary"]), "n_positions": _LONGEST_SEQUENCE}
    AutoConfig.for_model("gpt2", **sizes).save_pretrained(folder / row["model"])
    return {
        "--model": f"hf:{folder / row['model']}",
        "--strategy": "fsdp",
        "--topology": topology(int(row["devices"])),
        "--batch": str(int(row["micro_batch"]) * int(row["grad_accum"])),
        "--grad-accum": row["grad_accum"],
        "--seq-len": row["seq_len"],
        "--precision": "bf16-native",
        "--activation-checkpointing": row["activation_checkpointing"] == "true" or None,
    }


def pretraining_runs(folder: Path, rows: Sequence[Published]) -> list[Run]:
    """A step's work is the same on every card."""
    runs = []
    with local.opened({}, cards.find("a100-80gb")) as planner:
        for row in rows:
            estimate, tokens = estimated(planner, pretraining_options(folder, row))
            card = cards.named(row["hardware"])
            assert card
            seconds = tokens / float(row["tokens_per_second"])
            runs.append(Run(row["model"], card, estimate.load, seconds))
    return runs


def fitted(runs: Sequence[Run]) -> speed.Efficiency:
    def log_errors(values: Sequence[float]) -> list[float]:
        return [math.log(run.ratio(speed.Efficiency(*values))) for run in runs]

    start = speed.Efficiency(0.5, 0.5, 0.5, 0.5, 0.01)
    best = least_squares(log_errors, start, bounds=(0, 1), loss="soft_l1", f_scale=0.1)
    return speed.Efficiency(*(round(float(value), 3) for value in best.x))


def pretraining(runs: Sequence[Run]) -> None:
    ratios = []
    for model in dict.fromkeys(run.model for run in runs):
        fit = fitted([run for run in runs if run.model != model])
        ratios += [run.ratio(fit) for run in runs if run.model == model]
    errors = [abs(1 / ratio - 1) for ratio in ratios]
    low, high = speed.INTERVAL
    inside = sum(low <= ratio <= high for ratio in ratios)
    print(
        f"  leaving one model size out, rates are {median(errors):.1%} off in the median and "
        f"{quantiles(errors, n=10)[-1]:.1%} at the 90th percentile. {inside} of {len(runs)} lie in "
        f"intervals {high / low:.2f} times wide"
    )
    print(f"  fitted to all: {fitted(runs)}\n  in use:        {speed.FITTED}")


def cost(folder: Path) -> None:
    options = "--hardware=a100-80gb", "--topology=1x1,1x8,4x8", "--seq-len=4096", "--tokens=1B"
    for name, sizes in LLAMAS.items():
        config = AutoConfig.for_model("llama", **dict(zip(_LLAMA_SIZES, sizes, strict=True)))
        config.update({"num_key_value_heads": 8, "max_position_embeddings": 4096})
        config.save_pretrained(folder / "timed")
        command = BIN / "epochbench", "plan", f"--model=hf:{folder / 'timed'}", *options
        ratios = []
        for _ in range(3):
            importing = seconds_of(sys.executable, "-c", _IMPORTS)
            ratios.append(seconds_of(*command, "--precision=bf16-native") / importing)
        show(f"a plan for {name} weights, over importing torch and transformers", ratios, "x")
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"  the most memory that one took: {peak_kib / 1024:,.0f} MiB")


def main() -> None:
    data = os.environ.get("EPOCHBENCH_REFERENCE_DATA")
    with scratch() as folder:
        cost(folder)  # first, as a child starts with its parent's peak memory
        if data:
            fine_tuning(folder, read(Path(data, "memory/a100-fine-tuning.csv")))
            pretraining(pretraining_runs(folder, read(Path(data, "throughput/mpt-fsdp.csv"))))
