"""Hands what was measured to the `benchmark` fixture."""

from pytest_benchmark.fixture import BenchmarkFixture

from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import CheckResult
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.result import Baseline, Result
from epochbench.results.storage import benchmark_private

_RECORDED = "epochbench_record"

AnyRecord = CaseRecord | CheckResult | CheckpointRecord


def record(benchmark: BenchmarkFixture, result: Result, baseline: Baseline) -> None:
    """Give pytest-benchmark one round for each epoch. From here on, the case has a valid time."""
    _record(benchmark, CaseRecord.of(result, baseline))


def record_standing(benchmark: BenchmarkFixture, standing: CheckResult) -> None:
    """Give pytest-benchmark one round for each attempt of a device or link."""
    _record(benchmark, standing)


def record_checkpoint(benchmark: BenchmarkFixture, checkpoint: CheckpointRecord) -> None:
    """Give pytest-benchmark one round for each save that was timed."""
    _record(benchmark, checkpoint)


def _record(benchmark: BenchmarkFixture, found: AnyRecord) -> None:
    setattr(benchmark, _RECORDED, found)
    if found.rounds and not benchmark.disabled:
        benchmark.group = found.work
        benchmark.extra_info.update(found.stored())
        benchmark_private.add_rounds(benchmark, found.rounds)


def recorded(benchmark: BenchmarkFixture | None) -> AnyRecord | None:
    return getattr(benchmark, _RECORDED, None)
