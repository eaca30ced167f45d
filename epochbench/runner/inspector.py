"""Reads model and strategy files for the leader, and has the agents import what those need."""

from collections.abc import Iterable, Sequence

from epochbench import locations, tasks
from epochbench.errors import CaseFailure, InputError
from epochbench.plan.case import Case, Device, Recipe
from epochbench.plan.matrix import Review
from epochbench.plan.source import Source
from epochbench.runner.nodes import Nodes
from epochbench.workload import Context

# These take as long to import as torch, so the agents import them only once a model is read.
TRAINING_LIBRARIES = (
    "epochbench.worker.fabric_import",  # before any that imports Fabric
    "epochbench.worker.checkpoints.workload",
    "epochbench.worker.data.prepare",
    "epochbench.worker.estimate.cases",
    "epochbench.worker.fingerprint",
    "epochbench.worker.head_start",
    "epochbench.worker.health.device_speed",
    "epochbench.worker.inspection",
    "epochbench.worker.probing",
    "epochbench.worker.profiling.steps",
    "epochbench.worker.survey",
    "epochbench.worker.telemetry.flops",
    "epochbench.worker.telemetry.peak_flops",
    "epochbench.worker.trial",
    "epochbench.worker.verify.equivalence",
    "tensorboard.plugins.hparams.metadata",
)


class Inspector:
    def __init__(self, nodes: Nodes) -> None:
        self.refused: dict[Source, InputError] = {}
        self._nodes = nodes
        self._late_imports: dict[Source, tuple[str, ...]] = {}

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe | None:
        task = tasks.ReadModel(model=model, context=context)
        self._nodes.import_ahead(TRAINING_LIBRARIES)
        try:
            reading = self._nodes.run_or_stop(
                task, tasks.ModelReading, device, doing=f"read {model.path}"
            )
        except InputError as error:
            self.refused[model] = error
            return None
        self._import_ahead(reading.libraries)
        return reading.recipe

    def review(
        self, strategy: Source, cases: Sequence[Case], device: Device | None = None
    ) -> Review:
        """`device` is where to read the strategy's file. The default is the cases' device."""
        task = tasks.ReadStrategy(strategy=strategy, cases=tuple(cases))
        try:
            reading = self._nodes.run_anywhere(
                task, tasks.StrategyReading, device or cases[0].device
            )
        except CaseFailure as failure:
            if strategy.path.parent != locations.STRATEGIES:
                raise InputError(f"could not read {strategy.path}: {failure.reason}") from None
            return Review.without_engine(failure.reason, len(cases))  # a crash or a hang
        self._import_ahead(reading.libraries)
        self._late_imports[strategy] = reading.late_imports
        return reading.review

    def preload(self, strategies: Iterable[Source]) -> None:
        """Has the agents import what these strategies' engines would import in every rank."""
        libraries: list[str] = []
        for strategy in strategies:
            libraries += self._late_imports.pop(strategy, ())
        self.import_late(libraries)

    def import_late(self, libraries: Sequence[str]) -> None:
        """For imports after planning. A library may start CUDA, so forks are then tested again."""
        if libraries:
            self._import_ahead(libraries)
            self._nodes.confirm_fork()

    def _import_ahead(self, libraries: Sequence[str]) -> None:
        # DeepSpeed picks its device at import, so with two kinds each rank imports for itself.
        devices = self._nodes.devices
        if len(devices) == 1:
            self._nodes.import_ahead(libraries, devices[0])
