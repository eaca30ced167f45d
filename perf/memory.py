"""`epochbench memory` against the peaks that runs then measure.

Under tests/stand_ins/gpu/run, with STAND_IN_GPUS=4, the peaks are those of torch's allocator.
"""

from pathlib import Path

from transformers import AutoConfig

from epochbench.files import MIB
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline
from epochbench.runner import estimates
from perf import direct
from perf.common import scratch

STRATEGIES = "ddp", "fsdp", "deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3", "tp"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"


def decoder(folder: Path, kind: str, *sizes: int) -> str:
    config = AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)))
    config.save_pretrained(folder)
    return f"hf:{folder}"


def accuracy(folder: Path, model: str, options: dict[str, str]) -> None:
    typed = {"--model": model, "--preset": "quick", "--threads": "1", "--batch": "1"}
    typed |= {"--batch-mode": "per-device", "--steps": "4", "--epochs": "1", **options}
    with direct.planned(folder, typed) as (run, planned):
        cases = [case for case in planned if not case.is_baseline]
        for case, found in zip(cases, estimates.of(run, cases), strict=True):
            if isinstance(found, str):
                print(f"  {case.strategy.name} at {case.topology}: {found}")
                continue
            record = CaseRecord.of(direct.train(run, case), NoBaseline(reason=""))
            said = found.peak_bytes
            peak = record.peak_allocated_bytes or record.peak_memory_bytes or 0
            print(
                f"  {case.strategy.name} at {case.topology}: {said / MIB:.0f} against "
                f"{peak / MIB:.0f} MiB, {said / peak - 1:+.0%}",
                flush=True,
            )


def layouts(folder: Path) -> None:
    print("  Smaller models, with sequences of 256 in four micro-batches:")
    options = {"--topology": "1x4", "--seq-len": "256", "--batch": "4", "--grad-accum": "4"}
    dense = decoder(folder / "dense", "llama", 256, 768, 8, 1024)
    accuracy(folder, dense, {"--strategy": "cp,fsdp_cp,pp,fsdp_pp", **options})
    experts = decoder(folder / "experts", "mixtral", 256, 768, 2, 1024)
    accuracy(folder, experts, {"--strategy": "ep", **options})


def main() -> None:
    with scratch() as folder:
        model = decoder(folder / "llama", "llama", 512, 1536, 8, 4096)
        accuracy(folder, model, {"--strategy": ",".join(STRATEGIES), "--topology": "1x2,1x4"})
        layouts(folder)
