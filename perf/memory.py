"""`epochbench memory` against the peaks that runs then measure, and its cost for a large model.

Under tests/stand_ins/gpu/run, with STAND_IN_GPUS=4, the peaks are those of torch's allocator.
"""

import subprocess
import time
from pathlib import Path

import psutil
from transformers import AutoConfig

from epochbench.files import MIB
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline
from epochbench.runner import memory
from perf import direct
from perf.common import BIN, scratch

STRATEGIES = "ddp", "fsdp", "deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"


def llama(folder: Path, *sizes: int) -> str:
    config = AutoConfig.for_model("llama", **dict(zip(_SIZES, sizes, strict=True)))
    config.save_pretrained(folder)
    return f"hf:{folder}"


def accuracy(folder: Path) -> None:
    typed = {"--model": llama(folder / "llama", 512, 1536, 8, 4096), "--preset": "quick"}
    typed |= {"--strategy": ",".join(STRATEGIES), "--topology": "1x2,1x4", "--threads": "1"}
    typed |= {"--batch": "1", "--batch-mode": "per-device", "--steps": "4", "--epochs": "1"}
    with direct.planned(folder, typed) as (run, cases):
        by_id = {case.id: case for case in cases}
        for case, _, _, found, _ in memory.forecast(run.options.settings, None):
            assert found
            record = CaseRecord.of(direct.train(run, by_id[case.id]), NoBaseline(reason=""))
            said = sum(found.parts.values())
            peak = record.peak_allocated_bytes or record.peak_memory_bytes or 0
            print(
                f"  {case.strategy.name} at {case.topology}: {said / MIB:.0f} against "
                f"{peak / MIB:.0f} MiB, {said / peak - 1:+.0%}",
                flush=True,
            )


def cost(folder: Path, strategy: str) -> None:
    model = f"--model={llama(folder / 'large', 4096, 11008, 32, 32000)}"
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
