"""How a case ended. The runner makes this record, a saved run holds it, and the tables show it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer

from epochbench import text
from epochbench.errors import FailureStatus
from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.plan.script_case import AnyCase, ScriptCase
from epochbench.plan.settings import WORK_SETTINGS, OptionalSettings
from epochbench.plan.topology import ONE_DEVICE, Topology
from epochbench.results import metrics
from epochbench.results.check_result import Seconds
from epochbench.results.metrics import Metrics, Positive
from epochbench.results.result import Baseline, NoBaseline, Result
from epochbench.results.script import Observation
from epochbench.results.spread import Spread

NoTime = FailureStatus | Literal["skipped"]

_NOTABLE_DATA_WAIT = 0.1  # of the epoch
_TRUSTED_STEPS = 10
_Topology = Annotated[Topology, BeforeValidator(Topology.parse_stored), PlainSerializer(str)]


class _Identity(Axes):
    """Less strict than a `Case`, since an imported table gives few of these."""

    # pytest-benchmark stores these four in its own fields.
    run: str = Field("", exclude=True)
    id: str = Field(exclude=True)
    work: str | None = Field(None, exclude=True)  # None if the case never reached its data
    rounds: Sequence[Seconds] = Field((), exclude=True)  # the epochs, if it has a valid time

    status: str
    reason: str | None = None
    remarks: tuple[str, ...] = ()
    model: str = "?"
    strategy: str = "?"
    device: str | None = None
    topology: _Topology = ONE_DEVICE
    epochs: Positive | None = None
    preset: str | None = None
    follows_preset: bool = True
    batch: int | None = None
    batch_mode: str | None = None
    global_batch: int | None = None
    largest_batch: bool = False
    threads: int | None = None
    clip_norm: float | None = None
    imported: str | None = None
    includes_startup: bool = False
    times_steps: bool = False  # an imported table's, whose epoch is one step
    times_samples: bool = False  # or one sample, if it gives a throughput and no batch
    times_tokens: bool = False  # or one token


class CaseRecord(Metrics, OptionalSettings, _Identity):
    # Fields from a later release are kept as they are.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, ser_json_inf_nan="null")

    precision: str | None = None  # type: ignore[assignment]  # a table may name any, or none
    null_reasons: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, result: Result, baseline: Baseline) -> "CaseRecord":
        values, reasons = metrics.read_all(result)
        if (speedup := result.speedup_over(baseline)) is not None:
            values |= {
                "baseline": (baseline if isinstance(baseline, Result) else result).case.id,
                "speedup": speedup,
                "speedup_interval": result.speedup_interval(baseline),
                "efficiency": result.efficiency_over(baseline),
            }
        elif isinstance(baseline, NoBaseline):
            reasons["speedup"] = reasons["efficiency"] = baseline.reason
        rounds = [epoch.seconds for epoch in result.epochs]
        values |= {"work": result.work, "rounds": rounds, "null_reasons": reasons}
        if result.script:
            values |= _settings_of_script(result.script, result.case.topology)
        return cls._of_case(result.case, "passed", None, _remarks(result), **values)

    @classmethod
    def without_time(
        cls, case: AnyCase, status: NoTime, reason: str, kind: str | None = None
    ) -> "CaseRecord":
        """`kind` is that of the finding, if a check found it wrong."""
        values: dict[str, Any] = {"verification_kind": kind} if kind else {}
        if isinstance(case, ScriptCase) and case.model.script.variant:
            values["variant"] = case.model.script.variant
        if case.largest_batch:
            values |= {"batch": None, "global_batch": None}
        warnings = _warnings(case) if status != "skipped" else ()
        return cls._of_case(case, status, reason, warnings, **values)

    @classmethod
    def _of_case(
        cls, case: AnyCase, status: str, reason: str | None, remarks: Iterable[str], **values: Any
    ) -> "CaseRecord":
        known = {"id": case.id, "status": status, "reason": reason, "remarks": tuple(remarks)}
        fields: Any = case.settings() | known | {"topology": case.topology} | values
        # Not validated: a loss may be NaN here, and becomes null as it is saved.
        return cls.model_construct(**fields)

    def stored(self) -> dict[str, Any]:
        """As pytest-benchmark's `extra_info`."""
        return self.model_dump(mode="json", exclude_unset=True)

    @property
    def work_settings(self) -> dict[str, object]:
        """The settings in which cases must agree to be compared."""
        names = "preset", "epochs", "batch", "batch_mode", "includes_startup", *WORK_SETTINGS
        largest = {"batch": "max"} if self.largest_batch else {}
        return {name: getattr(self, name) for name in names} | largest

    @property
    def caveat(self) -> str | None:
        """Why its time may not be for the baseline's work. It is then never ranked."""
        if self.verification == "approximate":
            by = f"by up to {self.update_difference or 0:.2g} of their norm"
            return f"approximate: its checked gradients differ from exact ones {by}"
        is_unverified = self.verification == "not verified"
        return f"not verified: {self.verification_reason}" if is_unverified else None

    @property
    def round_name(self) -> str:
        """What `epoch_seconds` is the time of."""
        if self.times_tokens:
            return "token"
        return "step" if self.times_steps else "sample" if self.times_samples else "epoch"

    @property
    def repeats(self) -> int:
        return max(1, len(self.repeat_epoch_seconds))

    @property
    def times(self) -> Sequence[float]:
        """To judge noise by. Epochs share a process, so they understate it."""
        return self.repeat_epoch_seconds if self.repeats > 1 else self.rounds

    @cached_property
    def spread(self) -> Spread:
        return Spread.of(self.times)


def _settings_of_script(observation: Observation, topology: Topology) -> dict[str, object]:
    """Those that only running it tells."""
    devices = 1 if observation.batch_mode == "global" else topology.devices
    return {
        "batch": observation.global_batch // devices,
        "global_batch": observation.global_batch,
        "batch_mode": observation.batch_mode,
        "precision": observation.precision,
    }


def _warnings(case: AnyCase) -> list[str]:
    return [f"WARNING: {case.known_fault}"] if isinstance(case, Case) and case.known_fault else []


def _more_steps(result: Result) -> str:
    case = result.case
    if isinstance(case, ScriptCase):
        return f"--steps {_TRUSTED_STEPS}"
    samples = _TRUSTED_STEPS * case.global_batch
    if case.steps and samples <= result.dataset_size:
        return f"--steps {samples // case.batch}"
    ways = {
        "--preset full": case.preset != "full" and case.recipe.takes_context,
        "--batch-mode global": case.global_batch > case.batch and not case.largest_batch,
    }
    return " or ".join(way for way in ways if ways[way]) or "more data or a smaller --batch"


def _remarks(result: Result) -> Iterator[str]:
    run = result.runs[0]
    yield from (*_warnings(result.case), *result.remarks)
    if run.skipped_steps:
        steps = result.steps_per_epoch * result.case.epochs
        yield f"the fp16 loss scaler skipped {run.skipped_steps} of {steps} timed steps"
    if result.lowest_late_loss >= result.starting_loss and not result.case.largest_batch:
        yield "its loss did not fall. If it should have, check the learning rate"
    if run.evaluation.reason:
        yield f"not evaluated: {run.evaluation.reason}"
    case = result.case
    is_quick = isinstance(case, Case) and case.preset == "quick" and case.recipe.takes_context
    if result.steps_per_epoch < _TRUSTED_STEPS and not is_quick:  # that has a caution of its own
        yield (
            f"an epoch has only {text.count(result.steps_per_epoch, 'step')}, which is too few to "
            f"trust. Use {_more_steps(result)}"
        )
    if result.batch_bound == "data":
        yield "a larger batch would fit in memory, but the data set has no more samples"
    for disturbance in result.disturbances:
        yield f"WARNING: {disturbance}, so this time is too long. Repeat it on a quiet machine"
    yield from _remarks_on_waiting(result)
    if run.board_error:
        yield f"no TensorBoard log: {run.board_error}"
    throttled = {why for sensor in run.sensors for why in sensor.throttling or ()}
    if throttled:
        yield f"a GPU was throttled: {', '.join(sorted(throttled))}"
    if run.sensors and result.short_sensor_window:
        yield "the epochs are too short for the sensors, so utilisation and energy are rough"
    if result.peak_tflops_source == "measured":
        yield (
            f"MFU is against a matrix product timed on this GPU, at {result.peak_tflops:.3g} "
            "TFLOP/s. To use the published peak, give --peak-tflops"
        )
    if result.profile.unavailable:
        yield f"the breakdown is unavailable: {result.profile.unavailable}"


def _remarks_on_waiting(result: Result) -> Iterator[str]:
    run, script = result.runs[0], result.script
    share = result.data_wait_seconds / result.epoch_seconds
    is_a_finding = any(slowdown.cause == "data" for slowdown in run.slowdowns)
    if share > _NOTABLE_DATA_WAIT and not is_a_finding:
        line = script.data_line if script else ""
        yield f"{line}it waited for data for {share:.0%} of its time"
    if script and (script.evaluation_seconds or script.checkpoint_seconds):
        pauses = {"evaluation": script.evaluation_seconds, "checkpoints": script.checkpoint_seconds}
        listed = " and ".join(f"{text.duration(s)} of {what}" for what, s in pauses.items() if s)
        yield f"{listed} fell between its steps. That is no part of their time"
