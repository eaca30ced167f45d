"""`epochbench memory` against the peaks that runs then measure, and its cost for a large model.

Under tests/stand_ins/gpu/run, the peaks are those of torch's allocator.
"""

import json
import subprocess
import time
from pathlib import Path

import psutil
from transformers import AutoConfig

from epochbench.files import MIB
from perf.common import BIN, bench, scratch

STRATEGIES = "ddp", "fsdp", "deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"


def llama(folder: Path, *sizes: int) -> str:
    config = AutoConfig.for_model("llama", **dict(zip(_SIZES, sizes, strict=True)))
    config.save_pretrained(folder)
    return f"--model=hf:{folder}"


def accuracy(folder: Path) -> None:
    options = llama(folder / "llama", 768, 2048, 5, 8192), f"--strategy={','.join(STRATEGIES)}"
    settings = *options, "--topology=1x2,1x4", "--batch=2", "--batch-mode=per-device"
    rows = json.loads(
        subprocess.check_output([BIN / "epochbench", "memory", *settings, "--format=json"])
    )
    _, run = bench(folder, *settings, "--steps=3", "--epochs=1", "--min-speedup=0")
    peaks = {
        (record.strategy, str(record.topology)): record.peak_allocated_bytes
        or record.peak_memory_bytes
        for record in run.records
    }
    for row in rows:
        if peak := peaks[row["strategy"], row["topology"]]:
            print(
                f"  {row['strategy']} at {row['topology']}: {row['peak_memory_bytes'] / MIB:.0f} "
                f"against {peak / MIB:.0f} MiB, {row['peak_memory_bytes'] / peak - 1:+.0%}"
            )


def cost(folder: Path, strategy: str) -> None:
    model = llama(folder / "large", 4096, 11008, 32, 32000)
    options = "--preset=full", "--precision=bf16-native", "--hardware=a100-80gb"
    command = [str(BIN / "epochbench"), "memory", model, f"--strategy={strategy}", *options]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        leader = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                family = [leader, *leader.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            except psutil.Error:  # one of them has just ended
                continue
            time.sleep(0.5)
    assert process.returncode == 0
    seconds = time.perf_counter() - began
    print(f"  6.7 billion weights under {strategy}: {seconds:.0f} s and {peak / MIB:,.0f} MiB")


def main() -> None:
    with scratch() as folder:
        accuracy(folder)
        for strategy in ("fsdp", "deepspeed_zero3"):
            cost(folder, strategy)
