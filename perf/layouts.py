"""The share of one process's memory that cp, pp and ep hold at four ranks, of what they split.

That part is made larger, and the growth of the largest rank's peak is set against one process's.
Under tests/stand_ins/gpu/run, with STAND_IN_GPUS=4, the peaks are those of torch's allocator.
"""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from epochbench.files import MIB
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline
from perf import direct
from perf.common import scratch

MODEL_FILE = """
from dataclasses import replace
from epochbench import Context, models

whole = models.load("hf:{folder}", Context(preset="quick", seq_len={length}))
workload = replace(whole, evaluate=None, eval_dataset=None)
"""
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
NARROW = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512, **HEADS}
WIDE = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 256, **HEADS}


class Size(NamedTuple):
    kind: str
    length: int
    config: dict[str, Any]


class Comparison(NamedTuple):
    what: str
    small: Size
    large: Size


COMPARISONS = {
    "cp": Comparison(
        "activations",
        # Both are long, so that the peak is in a pass, and glibc returns each part's tensors.
        Size("llama", 384, NARROW | {"num_hidden_layers": 6}),
        Size("llama", 768, NARROW | {"num_hidden_layers": 6}),
    ),
    "pp": Comparison(
        "blocks, with their gradients and Adam's state",
        Size("llama", 8, WIDE | {"num_hidden_layers": 4}),
        Size("llama", 8, WIDE | {"num_hidden_layers": 16}),
    ),
    "ep": Comparison(
        "experts, with their gradients and Adam's state",
        Size("mixtral", 8, WIDE | {"num_hidden_layers": 4, "num_local_experts": 4}),
        Size("mixtral", 8, WIDE | {"num_hidden_layers": 4, "num_local_experts": 8}),
    ),
}


def write_model(folder: Path, name: str, size: Size) -> str:
    AutoConfig.for_model(size.kind, **size.config).save_pretrained(folder / name)
    path = folder / f"{name}.py"
    path.write_text(MODEL_FILE.format(folder=folder / name, length=size.length))
    return str(path)


def compare(folder: Path, strategy: str, comparison: Comparison) -> None:
    small = write_model(folder, f"small_{strategy}", comparison.small)
    large = write_model(folder, f"large_{strategy}", comparison.large)
    typed = {"--model": f"{small},{large}", "--strategy": strategy, "--topology": "1x4"}
    typed |= {"--batch": "4", "--batch-mode": "global", "--steps": "1", "--epochs": "1"}
    typed |= {"--threads": "1", "--grad-accum": "4" if strategy == "pp" else "1"}
    peaks: dict[str, list[float]] = {"single": [], strategy: []}
    with direct.planned(folder, typed) as (run, cases):
        for case in cases:
            record = CaseRecord.of(direct.train(run, case), NoBaseline(reason=""))
            peak = record.peak_allocated_bytes or record.peak_memory_bytes or 0
            peaks[case.strategy.name].append(peak / MIB)
    alone, split = (after - before for before, after in peaks.values())
    print(
        f"  {strategy} holds {split / alone:.0%} of the {comparison.what}: {split:.0f} against "
        f"{alone:.0f} MiB. Its whole peak is {peaks[strategy][1]:.0f} against "
        f"{peaks['single'][1]:.0f} MiB",
        flush=True,
    )


def main() -> None:
    with scratch() as folder:
        for strategy, comparison in COMPARISONS.items():
            compare(folder, strategy, comparison)
