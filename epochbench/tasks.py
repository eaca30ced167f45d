"""What the runner asks of a worker, and what each task returns."""

from pathlib import Path

from pydantic import Field

from epochbench.launch.messages import Task
from epochbench.plan.case import BaseCase, Case, Recipe
from epochbench.plan.hazard import Hazard
from epochbench.plan.layout import RankInfo
from epochbench.plan.matrix import Review
from epochbench.plan.profiler import Profiler
from epochbench.plan.script_case import ScriptCase
from epochbench.plan.source import Source
from epochbench.plan.speed import Load
from epochbench.record import Record
from epochbench.results.check_result import Transfer
from epochbench.results.checkpoints.script import ScriptTrace
from epochbench.results.checkpoints.trace import Trace
from epochbench.results.findings import Findings, StateChange
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.telemetry import Sensor
from epochbench.workload import Context


class InspectNode(Task):
    entry = "epochbench.worker.node_info:inspect"
    gpus: bool


class ReadModel(Task):
    entry = "epochbench.worker.inspection:read_model"
    model: Source
    context: Context


class ModelReading(Record):
    recipe: Recipe
    libraries: tuple[str, ...]


class ReadStrategy(Task):
    entry = "epochbench.worker.inspection:read_strategy"
    strategy: Source
    cases: tuple[Case, ...]


class StrategyReading(Record):
    review: Review
    libraries: tuple[str, ...] = ()
    late_imports: tuple[str, ...] = ()


class PrepareData(Task):
    entry = "epochbench.worker.data.prepare:prepare"
    case: Case
    file: Path


class Data(Record):
    id: str
    samples: int
    file: Path | None  # the tensors, if that is all the data set is
    is_stream: bool = False
    # Unless there is a file: signatures of some batches, which each process must find too
    batches: tuple[tuple[tuple[float, float], ...], ...] = ()
    held_out: "Data | None" = None  # for the evaluation
    why_no_held_out: str | None = None
    warnings: tuple[str, ...] = ()
    remark: str | None = None  # the data set's own, to show with its cases


class BuiltModel(Record):
    fingerprint: Fingerprint
    libraries: tuple[str, ...]  # that building it imported


class TakeFingerprint(Task):
    entry = "epochbench.worker.fingerprint:of_workload"
    model: Source
    context: Context


class CaseTask(Task):
    """What any rank of a case is given."""

    case: BaseCase
    rank_info: RankInfo


class RankTask(CaseTask):
    """For a rank of a workload."""

    case: Case
    data: Data
    hazards: tuple[Hazard, ...] | None = None  # for the engine. None: there has been no survey


class TimedRun(CaseTask):
    board: Path  # for TensorBoard's event file


class Train(RankTask, TimedRun):
    entry = "epochbench.worker.loop:train"
    audits: bool = True
    evaluates: bool = True
    checks_start: bool = False  # the check could not build the whole model
    own_weights: frozenset[str] = frozenset()  # frozen, and shown not to need to agree


class TryBatch(RankTask):
    entry = "epochbench.worker.loop:try_batch"


class TimeSteps(RankTask):
    entry = "epochbench.worker.trial:time_steps"
    seconds: float
    least_steps: int
    hopeless_step_seconds: float | None  # with steps this slow, it ends early


class TimedSteps(Record):
    steps: int
    step_seconds: float  # the median, on the slowest rank
    peak_memory_bytes: int | None
    has_batch_norm: bool


class ProfileSteps(CaseTask):
    profiler: Profiler
    folder: Path
    under_nsys: bool

    @property
    def traces(self) -> bool:
        settings = self.profiler
        return settings.trace and settings.covers(self.rank_info.rank) and not self.under_nsys

    @property
    def writes_summary(self) -> bool:
        return self.rank_info.rank == min(self.profiler.ranks or [0])


class ProfileWorkload(RankTask, ProfileSteps):
    entry = "epochbench.worker.profiling.steps:profile"


class ScriptTask(CaseTask):
    case: ScriptCase
    arguments: tuple[str, ...] = Field(repr=False)  # the case has them only with secrets masked


class TimeScript(ScriptTask, TimedRun):
    entry = "epochbench.worker.script.run:time_script"
    checks: bool = True  # off only after they have failed
    counts_flops: bool = False
    recording: Path | None = None  # a folder, for what the replay needs


class ReplayScript(ScriptTask):
    """On one rank. Its case is the baseline."""

    entry = "epochbench.worker.script.run:replay_script"
    recording: Path
    has_same_batch: bool  # the recorded run's global batch is the baseline's
    is_sliced: bool
    precision: str  # of the recorded run
    baseline_start: str | None


class Replayed(Record):
    findings: Findings


class ProfileScript(ScriptTask, ProfileSteps):
    entry = "epochbench.worker.script.run:profile_script"


class CountFlops(RankTask):
    entry = "epochbench.worker.telemetry.flops:count"
    on_fake_tensors: bool = False


SURVEY_NEEDED = "the ranks' passes may differ"  # how a check ends that asks for one


class SurveyPasses(RankTask):
    entry = "epochbench.worker.survey:survey"
    is_thorough: bool = False  # it looks for a difference for as long as the case would train


class Survey(Record):
    hazards: tuple[Hazard, ...] = ()  # those that the case's engine can allow for
    obstacle: str | None = None  # why it cannot run the model, and what to do


class MeasurePeak(RankTask):
    entry = "epochbench.worker.telemetry.peak_flops:measure"


class CheckEquivalence(RankTask):
    entry = "epochbench.worker.verify.equivalence:check"
    # If any are given, it trains until it sees one of them, and checks only the state around that.
    until: frozenset[StateChange] = frozenset()
    at_the_end: frozenset[str] = (
        frozenset()
    )  # variables to check after as many steps as the run has


class Checked(Record):
    findings: Findings


class Target(Record):
    """The device that a case is estimated for."""

    hardware: str
    capacity_bytes: int  # or the case's --memory-limit
    is_elsewhere: bool = False  # it is not this machine's


class EstimateCases(Task):
    entry = "epochbench.worker.estimate.cases:estimate"
    cases: tuple[Case, ...]
    targets: tuple[Target, ...]  # one for each


class Estimate(Record):
    parts: dict[str, int]  # bytes on one device, at the peak
    needed_bytes: int  # with what else the device must hold
    capacity_bytes: int
    largest_batch: int | None
    load: Load
    step_seconds: float  # for a device with no published figures, only to put cases in order
    samples: int | None  # in the data set. None for a stream with no length
    tokens_per_sample: float | None

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.capacity_bytes

    @property
    def sent_bytes(self) -> int:
        """By each device, in a step."""
        return round(sum(transfer.sent_bytes for transfer in self.load.transfers))


class Estimates(Record):
    answers: tuple[Estimate | str, ...]  # for each case its estimate, or why there is none


class CheckNode(Task):
    entry = "epochbench.worker.health.node:check_node"
    hosts: tuple[str, ...]
    shared_file: Path


class NodeHealth(Record):
    unresolved: tuple[str, ...]
    sees_shared_file: bool
    unwritable: tuple[str, ...]


class AddRanks(Task):
    entry = "epochbench.worker.health.node:add_ranks"
    rank_info: RankInfo


class RankSum(Record):
    total: int


class TimeDevice(RankTask):
    entry = "epochbench.worker.health.device_speed:time_device"
    seconds: float


class DeviceSpeed(Record):
    step_seconds: float
    other_load: float | None
    sensors: tuple[Sensor, ...]
    core_wait: float = 0  # the share of its time


class TimeCollectives(Task):
    entry = "epochbench.worker.health.collectives:time_collectives"
    rank_info: RankInfo


class Transfers(Record):
    transfers: tuple[Transfer, ...]
    wrong: str | None


class TryFolder(Task):
    entry = "epochbench.worker.checkpoints.storage:try_folder"
    folder: Path


class FolderTried(Record):
    exists: bool
    error: str | None = None  # of a write


class TimeStorage(Task):
    entry = "epochbench.worker.checkpoints.storage:time_storage"
    rank_info: RankInfo
    folder: Path
    size_bytes: int  # of each rank's file
    shift: int  # it reads the file of the rank this much further on


class StorageTimes(Record):
    write_seconds: float
    read_seconds: float
    wrong: str | None  # about the bytes that came back
    why_cached: str | None
    file_system: str


class CheckpointTask(RankTask):
    folder: Path
    key: str = Field(repr=False)  # signs the objects that the ranks send each other


class SaveCheckpoint(CheckpointTask):
    entry = "epochbench.worker.checkpoints.workload:save"
    background_folder: Path  # for the asynchronous save


class Saved(Record):
    trace: Trace
    seconds: float
    size_bytes: int
    has_grown: bool  # since the save returned. Only rank 0 looks
    stall_seconds: float | None
    why_no_stall: str | None
    file_system: str


class ResumeFromCheckpoint(CheckpointTask):
    entry = "epochbench.worker.checkpoints.workload:resume"


class Resumed(Record):
    trace: Trace
    seconds: float
    why_cached: str | None  # why the load may have read from a cache


SAVED_FLAG, COPIED_FLAG = "saved", "copied"  # files by which rank 0 has the leader take a snapshot


class TraceScript(ScriptTask):
    folder: Path  # for the flags, and for the first run's batches and random draws


class TraceScriptsSave(TraceScript):
    entry = "epochbench.worker.checkpoints.script.plans:trace_save"
    most_steps: int  # to wait for a save
    most_seconds: float
    ignored_sites: frozenset[str]  # where it saves something that it does not resume from


class TraceScriptsResume(TraceScript):
    entry = "epochbench.worker.checkpoints.script.plans:trace_resume"
    updates: int
    # By rank, from an earlier resume. With them, this one gets the first run's random draws.
    batch_numbers: tuple[tuple[int, ...], ...] | None = None
    pass_numbers: tuple[tuple[int, ...], ...] = ()


class ScriptTraced(Record):
    trace: ScriptTrace | None = None
    why_none: str | None = None
    steps_before: int = 0  # the save
    sites: frozenset[str] = frozenset()
    is_by_a_thread: bool = False
