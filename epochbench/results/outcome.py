"""How each case of a run ended, and the form in which that is saved. See docs/format.md."""

from dataclasses import dataclass
from typing import Any, Literal

from epochbench.errors import FailureStatus
from epochbench.plan.allocation import Allocation
from epochbench.plan.case import Case
from epochbench.results.result import Baseline, NoBaseline, Result

SCHEMA = 1


@dataclass(frozen=True)
class Measured:
    result: Result
    baseline: Baseline
    status: Literal["passed", "failed"] = "passed"
    reason: str | None = None

    @property
    def case(self) -> Case:
        return self.result.case


@dataclass(frozen=True)
class Unmeasured:
    case: Case
    status: FailureStatus | Literal["skipped"]
    reason: str


Outcome = Measured | Unmeasured


def extra_info(outcome: Measured) -> dict[str, Any]:
    result, baseline = outcome.result, outcome.baseline
    speedup = result.speedup_over(baseline)
    null_reasons = {}
    if speedup is None and isinstance(baseline, NoBaseline):
        null_reasons["speedup"] = null_reasons["efficiency"] = baseline.reason
    if result.peak_memory_bytes is None:
        null_reasons["peak_memory_bytes"] = "this kernel or C library cannot report a peak"
    return {
        "status": outcome.status,
        "reason": outcome.reason,
        **_settings(result.case),
        "data": result.data_id,
        "hosts": list(result.hosts),
        "hardware": result.hardware,
        "oversubscribed": result.oversubscribed,
        "verification": result.verification.verdict,
        "verification_reason": result.verification.reason,
        "update_difference": result.verification.difference,
        "samples_per_epoch": result.samples_per_epoch,
        "steps_per_epoch": result.steps_per_epoch,
        "samples_per_second": result.samples_per_second,
        "step_seconds": result.step_seconds,
        "data_wait_seconds": result.data_wait_seconds,
        "startup_seconds": result.startup_seconds,
        "check_seconds": result.check_seconds,
        "starting_loss": result.starting_loss,
        "epoch_losses": [epoch.mean_loss for epoch in result.epochs],
        "final_loss": result.final_loss,
        "baseline": None if speedup is None else result.case.baseline().id,
        "speedup": speedup,
        "efficiency": result.efficiency_over(baseline),
        "peak_memory_bytes": result.peak_memory_bytes,
        "rank_peak_memory_bytes": list(result.rank_peak_memory_bytes),
        "null_reasons": null_reasons,
    }


def unmeasured_info(outcome: Unmeasured) -> dict[str, Any]:
    case = outcome.case
    return {"id": case.id, "status": outcome.status, "reason": outcome.reason, **_settings(case)}


def machine_info(allocation: Allocation, threads: list[int]) -> dict[str, Any]:
    nodes = []
    for host, agents in allocation.nodes.items():
        survey = next(iter(agents.values()))
        gpus = {gpu.uuid: gpu for seen in agents.values() for gpu in seen.gpus}.values()
        nodes.append(
            {
                "host": host,
                "cpu": survey.cpu,
                "cores": allocation.cores(host),
                "memory_bytes": survey.memory_bytes,
                "gpus": [gpu.model_dump(include={"name", "uuid", "memory_bytes"}) for gpu in gpus],
                "software": survey.software,
            }
        )
    return {"nodes": nodes, "threads": threads}


def _settings(case: Case) -> dict[str, Any]:
    plain = {
        "device",
        "epochs",
        "preset",
        "batch",
        "batch_mode",
        "precision",
        "steps",
        "grad_accum",
        "activation_checkpointing",
        "compile",
        "seed",
        "threads",
        "deepspeed_config",
    }
    return {
        "model": case.model.name,
        "strategy": case.strategy.name,
        "topology": str(case.topology),
        "global_batch": case.global_batch,
        "clip_norm": case.recipe.clip_norm,
        **case.model_dump(include=plain),
    }
