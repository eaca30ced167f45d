"""Each figure that is stored of a case, declared once.

The saved field, its reason for being null, CSV, the tables' columns and the table in docs/format.md
all follow from here. `make docs` rewrites that table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import Field

from epochbench import text
from epochbench.plan.script import Variant
from epochbench.plan.script_case import ScriptCase
from epochbench.record import Record, declared
from epochbench.results import telemetry
from epochbench.results.breakdown import Breakdown
from epochbench.results.check_result import Seconds
from epochbench.results.engine_settings import EngineSettings
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.inputs import FileState
from epochbench.results.result import Result
from epochbench.results.search import Search
from epochbench.results.split import Slowdown, StepSplit
from epochbench.results.telemetry import Measurement, PeakSource, Sensor

Positive = Annotated[int, Field(gt=0)]


@dataclass(frozen=True)
class Column:
    title: str
    show: Callable[..., str | None]  # given the value, and then those that `needs` names
    needs: tuple[str, ...] = ()
    # report: not in pytest's summary. on request: only some options give it. details: likewise,
    # and in a second table.
    where: Literal["always", "report", "on request", "details"] = "always"


@dataclass(frozen=True)
class Metric:
    meaning: str
    unit: str = ""
    better: Literal["lower", "higher", ""] = ""
    column: Column | None = None
    # A value or a `Measurement`. By default, the result's attribute of the same name.
    read: Callable[[Result], object] | None = None
    why_null: str | None = None


def _from_baseline(_: Result) -> None:
    """The record fills these in, as it knows the baseline."""


def _projected(name: str) -> Callable[[Result], object]:
    return lambda result: getattr(result.projection, name, None)


def _of_script(name: str) -> Callable[[Result], object]:
    return lambda result: getattr(result.script, name, None)


def _variant(result: Result) -> Variant | None:
    return result.case.model.script.variant if isinstance(result.case, ScriptCase) else None


def _command(result: Result) -> str | None:
    return str(result.case.model.script) if isinstance(result.case, ScriptCase) else None


def _from_profile(read: Callable[[Breakdown], object]) -> Callable[[Result], object]:
    def figure(result: Result) -> object:
        profile = result.profile
        why = profile.error or profile.unavailable or "it needs --profiling"
        return read(profile.breakdown) if profile.breakdown else Measurement(reason=why)

    return figure


def _gpu_utilisation(result: Result) -> Measurement:
    gpus = result.sensors("gpu")
    busy = telemetry.total(gpus, "utilisation_percent", "no GPU was used")
    return busy.times(1 / max(1, len(gpus)))


def _cpu_utilisation(result: Result) -> float:
    run, case = result.runs[0], result.case
    return 100 * run.cpu_seconds / (run.seconds * case.ranks * case.threads)


def _cpu_energy(result: Result) -> Measurement:
    cpus = result.sensors("cpu")
    covered = {sensor.host for sensor in cpus} >= set(result.hosts)
    return telemetry.total(cpus if covered else [], "energy_wh", "RAPL cannot be read")


def _energy(result: Result) -> Measurement:
    gpus = result.sensors("gpu")
    return telemetry.total(gpus, "energy_wh", "") if gpus else _cpu_energy(result)


def _largest_batch(bound: str, batch: int) -> str:
    return f"{batch} (all data)" if bound == "data" else str(batch)


def _tokens_per_device(result: Result) -> float | None:
    return (tokens := result.tokens_per_second) and tokens / result.case.topology.devices


def _ideal_bubble(result: Result) -> float | None:
    case = result.case
    if isinstance(case, ScriptCase) or case.pp_size == 1:
        return None
    return (case.pp_size - 1) / (case.grad_accum + case.pp_size - 1)


def _step_split(result: Result) -> tuple[StepSplit, ...] | None:
    repeats = [run.step_split for run in result.runs if run.step_split]
    return tuple(map(StepSplit.mean, zip(*repeats, strict=True))) or None


def _slowdowns(result: Result) -> tuple[Slowdown, ...]:
    """Other load, too, makes one rank late and a collective slow."""
    found = result.runs[0].slowdowns
    if result.oversubscribed or result.disturbances:
        return tuple(s for s in found if s.cause not in ("straggler", "communication"))
    return found


def _evaluation(result: Result) -> dict[str, float] | Measurement:
    reason = result.runs[0].evaluation.reason or "the workload sets no `evaluate`"
    return result.evaluation or Measurement(reason=reason)


def _flops_per_second(result: Result) -> Measurement:
    return result.flops_per_sample.times(result.samples_per_second)


def _mfu(result: Result) -> Measurement | None:
    peak = (result.peak_tflops or 0) * 1e12 * result.case.topology.devices
    return _flops_per_second(result).times(1 / peak) if peak else None


_NO_TOKENS = "the workload sets no `tokens`"
_NO_PEAK = "this device's peak is not known: give --peak-tflops"
_NO_MEMORY = "this kernel or C library cannot report a peak"


# fmt: off
class Metrics(Record):
    """Any may be absent: from a case with no time, an imported one, or an older run."""

    data: Annotated[str | None, Metric(
        "the data's name or fingerprint", read=attrgetter("data_id"))] = None
    hosts: Annotated[tuple[str, ...] | None, Metric("where it ran")] = None
    hardware: Annotated[str | None, Metric("the GPU's name, or the CPU's with the threads")] = None
    script: Annotated[str | None, Metric(
        "the command after `--script`, with its secrets masked", read=_command)] = None
    variant: Annotated[Variant | None, Metric(
        "the names and values that `--vary` put in that command", read=_variant)] = None
    inputs: Annotated[dict[str, FileState] | None, Metric(
        "the size, digests and time of each [file that it read](scripts.md#what-it-reads)")] = None
    engine: Annotated[str | None, Metric(
        "what that script trains with", "", "", Column("engine", str, where="on request"),
        _of_script("engine"))] = None
    oversubscribed: Annotated[bool, Metric("whether it had more threads than cores")] = False
    other_load: Annotated[float | None, Metric(
        "the share of a rank's cores that other processes took", better="lower",
        why_null="it is measured only for CPU ranks with cores of their own")] = None
    disturbed: Annotated[bool, Metric(
        "whether other load slowed it", read=lambda result: bool(result.disturbances))] = False
    verification: Annotated[str | None, Metric(
        "`baseline`, `verified`, `approximate` or `not verified`",
        read=attrgetter("verification.verdict"))] = None
    verification_reason: Annotated[str | None, Metric(
        "why it is not verified", read=attrgetter("verification.reason"))] = None
    verification_kind: Annotated[str | None, Metric(
        "the kind of finding that makes it `not verified` or `wrong`, such as `replicas differ`",
        read=attrgetter("verification.kind"))] = None
    update_difference: Annotated[float | None, Metric(
        "the largest difference of a checked step's gradient, as a share of its norm",
        read=attrgetter("verification.difference"))] = None
    verification_checks: Annotated[tuple[str, ...], Metric(
        "the [checks](equivalence.md) that ran", read=attrgetter("verification.checks"))] = ()
    skipped_steps: Annotated[int | None, Metric(
        "the timed steps that the fp16 scaler skipped", "", "lower",
        read=lambda result: result.runs[0].skipped_steps)] = None
    fingerprint: Annotated[Fingerprint | None, Metric(
        "digests of the workload's `network`, `trained_parameters`, `optimizer` and `schedule`",
        why_null="the model could not be built on its own")] = None

    samples_offered: Annotated[int | None, Metric("an epoch's samples")] = None
    samples_per_epoch: Annotated[Positive | None, Metric("the same, in whole batches")] = None
    recipe_samples: Annotated[Positive | None, Metric(
        "of all the workload's own epochs, whatever `--epochs` and `--steps`",
        why_null="a script, or data with no length, has no known end")] = None
    gradient_bytes: Annotated[int | None, Metric(
        "of the trained weights", "bytes",
        read=lambda result: result.reading("gradient_bytes", max))] = None
    steps_per_epoch: Annotated[int | None, Metric("optimizer steps")] = None
    total_seconds: Annotated[Seconds | None, Metric(
        "all epochs", "s", "lower", Column("total time", text.duration, where="report"))] = None
    epoch_seconds: Annotated[Seconds | None, Metric(
        "the average epoch", "s", "lower", Column("epoch", text.duration))] = None
    repeat_epoch_seconds: Annotated[list[Seconds], Metric("the same, for each repeat", "s")] = []
    composite_epoch_seconds: Annotated[list[Seconds], Metric(
        "the same, from each segment's fastest repeat, its second fastest, and so on", "s")] = []
    step_seconds: Annotated[float | None, Metric("the median step", "s", "lower")] = None
    data_wait_seconds: Annotated[float | None, Metric("in an epoch", "s", "lower")] = None
    step_split: Annotated[tuple[StepSplit, ...] | None, Metric(
        "the parts of each rank's mean step", "s", read=_step_split,
        why_null="every step had an evaluation or a checkpoint")] = None
    slowdowns: Annotated[tuple[Slowdown, ...], Metric(
        "up to three findings: `cause`, `share` of the step, `line` and `ranks`",
        read=_slowdowns)] = ()
    samples_per_second: Annotated[float | None, Metric(
        "over all devices", "1/s", "higher", Column("samples/s", text.figure))] = None
    tokens_per_second: Annotated[float | None, Metric(
        "the targets that the workload's `tokens` counts, over all devices", "1/s", "higher",
        Column("tokens/s", text.figure, where="on request"), why_null=_NO_TOKENS)] = None
    tokens_per_second_per_device: Annotated[float | None, Metric(
        "the same, over the number of devices", "1/s", "higher",
        Column("tokens/s/device", text.figure, where="on request"), _tokens_per_device, _NO_TOKENS,
    )] = None
    pipeline_bubble: Annotated[float | None, Metric(
        "the share of a step's passes in which a [stage](large-models.md#pipelines) waited, as a "
        "mean over the ranks", "", "lower",
        Column("bubble (formula)", "{:.0%} ({:.0%})".format, ("ideal_pipeline_bubble",),
               "on request"),
        lambda result: result.reading("pipeline_bubble", fmean))] = None
    ideal_pipeline_bubble: Annotated[float | None, Metric(
        "(stages - 1) / (micro-batches + stages - 1)", read=_ideal_bubble)] = None
    expert_imbalance: Annotated[float | None, Metric(
        "under `ep`, the tokens of each layer's busiest rank over the mean rank's", "", "lower",
        Column("expert imbalance", "{:.2f}".format, where="on request"),
        lambda result: result.reading("expert_imbalance", max))] = None

    starting_loss: Annotated[float | None, Metric("of the first warm-up step")] = None
    epoch_losses: Annotated[list[float | None] | None, Metric("each epoch's mean loss")] = None
    final_loss: Annotated[float | None, Metric(
        "the last epoch's", "", "lower", Column("final loss", "{:#.4g}".format))] = None
    evaluation: Annotated[dict[str, float | None] | None, Metric(
        "each name from the workload's `evaluate`, with its mean over the held-out data",
        read=_evaluation)] = None

    baseline: Annotated[str | None, Metric("the baseline's id", read=_from_baseline)] = None
    speedup: Annotated[float | None, Metric(
        "samples per second over the baseline's", "", "higher",
        Column("speedup", text.speedup, ("speedup_interval",)), _from_baseline)] = None
    speedup_interval: Annotated[tuple[float, float] | None, Metric(
        "its 95% interval, with `--repeats`", read=_from_baseline)] = None
    efficiency: Annotated[float | None, Metric(
        "speedup over the number of devices", "", "higher", Column("efficiency", "{:.1%}".format),
        _from_baseline)] = None

    startup_seconds: Annotated[float | None, Metric(
        "from launch to the end of the warm-up", "s", "lower", Column("start-up", text.duration),
    )] = None
    evaluation_seconds: Annotated[float | None, Metric(
        "a script's evaluations between its timed steps, which are no part of their time", "s",
        read=_of_script("evaluation_seconds"))] = None
    checkpoint_seconds: Annotated[float | None, Metric(
        "the same for its checkpoints", "s", read=_of_script("checkpoint_seconds"))] = None
    check_seconds: Annotated[float | None, Metric("the equivalence check", "s", "lower")] = None

    peak_memory_bytes: Annotated[int | None, Metric(
        "the largest of the ranks' peaks", "bytes", "lower", Column("peak memory", text.size),
        why_null=_NO_MEMORY)] = None
    rank_peak_memory_bytes: Annotated[tuple[int | None, ...], Metric("each rank's", "bytes")] = ()
    peak_allocated_bytes: Annotated[int | None, Metric(
        "the most that tensors held. If a GPU run lacks it, its `peak_memory_bytes` is this figure",
        "bytes", "lower", read=lambda result: result.reading("peak_allocated_bytes", max),
        why_null="it is measured only on a GPU")] = None
    memory_capacity_bytes: Annotated[Positive | None, Metric(
        "one device's memory, or its limit", "bytes")] = None
    memory_headroom_bytes: Annotated[int | None, Metric(
        "what was left of that at the peak", "bytes", "higher", why_null=_NO_MEMORY)] = None
    batch_bound: Annotated[str | None, Metric(
        "under `--batch max`, what limited `batch`: `memory` or `data`", column=Column(
            "largest batch", _largest_batch,
            ("batch",), "on request"))] = None

    gpu_utilisation_percent: Annotated[float | None, Metric(
        "the mean over the GPUs", "%", "higher", Column("GPU busy", "{:.0f}%".format),
        _gpu_utilisation)] = None
    cpu_utilisation_percent: Annotated[float | None, Metric(
        "of the ranks' threads", "%", "higher",
        Column("CPU busy", "{:.0f}%".format, where="report"), _cpu_utilisation)] = None
    energy_wh: Annotated[float | None, Metric(
        "of the GPUs, or in a CPU case the CPUs", "Wh", "lower",
        Column("energy", "{:.3g} Wh".format), _energy)] = None
    cpu_energy_wh: Annotated[float | None, Metric(
        "of the nodes' CPU packages", "Wh", "lower", read=_cpu_energy)] = None
    sensors: Annotated[tuple[Sensor, ...], Metric(
        "for each GPU and CPU package: utilisation, power, energy, throttling, other processes, "
        "and its `state` under load", read=lambda result: result.runs[0].sensors)] = ()
    short_sensor_window: Annotated[bool, Metric(
        "whether an epoch was too short for the sensors")] = False
    flops_per_second: Annotated[float | None, Metric(
        "over all devices", "FLOP/s", "higher", read=_flops_per_second)] = None
    peak_tflops: Annotated[float | None, Metric(
        "one device's peak", "TFLOP/s", why_null=_NO_PEAK)] = None
    peak_tflops_source: Annotated[PeakSource | None, Metric(
        "`published`, `measured` or `given`", why_null=_NO_PEAK)] = None
    mfu: Annotated[float | None, Metric(
        "model FLOPs utilisation", "", "higher", Column("MFU", "{:.1%}".format), _mfu, _NO_PEAK,
    )] = None
    breakdown: Annotated[Breakdown | None, Metric(
        "with the keys of `epochbench trace --json`", read=_from_profile(lambda b: b))] = None
    computation_fraction: Annotated[float | None, Metric(
        "compute, over the profiled time", "", "higher", Column("computation", "{:.0%}".format),
        _from_profile(attrgetter("computation_fraction")))] = None

    projected_epochs: Annotated[int | None, Metric(
        "under `--steps`, the whole recipe's epochs", read=_projected("epochs"))] = None
    projected_epoch_seconds: Annotated[Seconds | None, Metric(
        "one of them", "s", "lower", Column("projected full epoch", text.duration, where="details"),
        _projected("epoch_seconds"))] = None
    projected_total_seconds: Annotated[Seconds | None, Metric(
        "all of them", "s", "lower",
        Column("projected whole recipe", text.estimate, ("projected_total_interval",), "details"),
        _projected("total_seconds"))] = None
    projected_total_interval: Annotated[tuple[Seconds, Seconds] | None, Metric(
        "its 80% interval", "s", read=_projected("total_interval"))] = None
    setup_code: Annotated[str | None, Metric(
        "Python that trains under this engine", read=lambda r: r.runs[0].setup_code)] = None
    engine_settings: Annotated[EngineSettings | None, Metric(
        "what else `epochbench export` needs, such as DeepSpeed's whole config",
        read=lambda result: result.runs[0].engine_settings)] = None
    search: Annotated[Search | None, Metric(
        "of `--strategy auto`: the settings of the `winner`, and all `trials`. The case's own "
        "settings stay as they were given")] = None
# fmt: on


METRICS = declared(Metrics, Metric)


def read_all(result: Result) -> tuple[dict[str, Any], dict[str, str]]:
    """Each metric's value, and for those that are null the reason."""
    values: dict[str, Any] = {}
    reasons = {}
    for name, metric in METRICS.items():
        found = (metric.read or attrgetter(name))(result)
        values[name], reason = found, metric.why_null
        if isinstance(found, Measurement):
            values[name], reason = found.value, found.reason
        if values[name] is None and reason:
            reasons[name] = reason
    return values, reasons
