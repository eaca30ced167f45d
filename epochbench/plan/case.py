"""One benchmark case: all that a rank needs to know to train it."""

from abc import abstractmethod
from typing import Any, Self

from pydantic import Field

from epochbench.plan.layout import Axes, Layout
from epochbench.plan.precision import NUMERICS, Numerics
from epochbench.plan.settings import OPTIONAL, BatchMode, Device, Settings
from epochbench.plan.source import AUTO, Source, find_strategy
from epochbench.plan.topology import ONE_DEVICE, Topology
from epochbench.record import Record
from epochbench.workload import DECLARED_SETTINGS, Context, Preset

__all__ = ["BatchMode", "Case", "Device", "Recipe"]

BASELINE_STRATEGY = "single"
WARM_UP_STEPS = 5
CHECKED_STEPS = 2  # in the warm-up, and again after the timed steps
ENDLESS = 2**47  # the size of a stream that has no length
PRESET_OF_DEVICE: dict[Device, Preset] = {"cpu": "quick", "cuda": "standard"}
BATCH_MODE_OF_PRESET: dict[Preset, BatchMode] = {
    "quick": "global",
    "standard": "per-device",
    "full": "per-device",
}
_IN_EVERY_GROUP = "precision", "steps"


class Recipe(Record):
    """The numbers of a `Workload`, for the pytest process, which cannot import its file."""

    batch_size: int = Field(gt=0, strict=True)
    min_batch_size: int = Field(1, gt=0, strict=True)
    epochs: int = Field(gt=0, strict=True)
    loader_workers: int = Field(ge=0, strict=True)
    clip_norm: float | None = Field(gt=0, allow_inf_nan=False)
    loss_rel_tolerance: float = Field(ge=0)
    loss_abs_tolerance: float = Field(ge=0)
    samples: int | None = Field(None, gt=0, lt=ENDLESS, strict=True)
    find_unused_parameters: bool = False
    remark: str | None = None
    seq_len: int | None = Field(None, gt=0, strict=True)
    takes_context: bool
    file_digest: str

    def smallest_batch(self, grad_accum: int) -> int:
        return self.min_batch_size * grad_accum


class BaseCase(Record):
    """What a workload's case and a script's have in common."""

    model: Source
    strategy: Source
    device: Device
    topology: Topology
    threads: int
    steps: int | None = None
    memory_limit: int | None = None
    one_process: bool = False  # a single rank drives all of the devices
    # Its batch is then the smallest there can be, until a search has replaced it.
    largest_batch: bool = False

    @property
    @abstractmethod
    def id(self) -> str: ...

    @property
    @abstractmethod
    def ranks(self) -> int: ...

    @property
    def is_baseline(self) -> bool:
        return self.strategy.name == BASELINE_STRATEGY

    @property
    def is_auto(self) -> bool:
        return self.strategy == AUTO

    @abstractmethod
    def work(self, data_id: str, dataset_size: int) -> str:
        """Equal for two cases exactly when their times can be compared, on any hardware."""

    @abstractmethod
    def baseline(self) -> Self: ...

    def settings(self) -> dict[str, Any]:
        """As plain values, for storing."""
        return {
            "model": self.model.name,
            "strategy": self.strategy.name,
            "device": self.device,
            "topology": str(self.topology),
            "threads": self.threads,
            "largest_batch": self.largest_batch,
        }


class Case(Settings, Axes, BaseCase):
    """A workload under a strategy."""

    recipe: Recipe
    fewer_blocks: bool = False  # for a check, when the whole model does not fit in memory
    known_fault: str | None = None  # of the engine's installed release
    # Only the search of --strategy auto sets these three.
    bucket_scale: float = 1  # times the usual size of DDP's or DeepSpeed's buckets
    reshards: bool = True  # FSDP frees a block's weights between its forward and backward pass
    baseline_pass: int | None = None  # the baseline's micro-batch, as its settings are not these

    @property
    def id(self) -> str:
        head = [self.model.name, self.strategy.name, self.device, str(self.topology)]
        return "-".join([*head, f"e{self.epochs}", self.preset, *self.variations])

    @property
    def variations(self) -> list[str]:
        """A label for each setting that is not at its default."""
        usual_mode = self.largest_batch or self.batch_mode == BATCH_MODE_OF_PRESET[self.preset]
        labels = {
            "realdata": self.data is not None,
            "bmax": self.largest_batch,
            f"b{self.batch}": self.batch != self.recipe.batch_size and not self.largest_batch,
            self.batch_mode.replace("-", "_"): not usual_mode,
        }
        own = [label for label, applies in labels.items() if applies]
        return [*own, *self.labels("work", "method", "engine")]

    def work(self, data_id: str, dataset_size: int) -> str:
        batch, samples = str(self.batch), str(self.samples_offered(dataset_size))
        if self.largest_batch:  # each case has a batch of its own, which is what is being compared
            batch, samples = "max", f"{self.steps}batches" if self.steps else samples
        others = (p for name, p in self.phrases("work").items() if name not in _IN_EVERY_GROUP)
        return " ".join([
            f"{self.model.name} {self.preset} data={data_id} samples={samples}",
            f"epochs={self.epochs} {self.precision} batch={batch} {self.batch_mode}",
            *others,
        ])  # fmt: skip

    @property
    def file_digest(self) -> str:
        return self.recipe.file_digest

    @property
    def context(self) -> Context:
        return Context(
            preset=self.preset,
            data=self.data,
            tokenizer=self.tokenizer,
            hf_model=self.model.hf_model,
            **{name: getattr(self, name) for name in DECLARED_SETTINGS},
        )

    @property
    def layout(self) -> Layout:
        devices = self.topology.devices
        if self.one_process:
            return Layout(ranks=1, devices_per_rank=devices)
        return Layout(ranks=devices, **self.axis_sizes)

    @property
    def numerics(self) -> Numerics:
        return NUMERICS[self.precision]

    @property
    def number_format(self) -> str:
        """What the hardware computes in."""
        return self.numerics.number_format

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @property
    def global_batch(self) -> int:
        return self.batch if self.batch_mode == "global" else self.batch * self.layout.replicas

    @property
    def batch_parts(self) -> int:
        """Into how many forward passes, over all devices, a step's batch is divided."""
        return self.layout.replicas * self.grad_accum

    @property
    def micro_batch(self) -> int:
        """The samples that one rank takes through one forward pass."""
        return self.global_batch // (self.layout.dp_size * self.grad_accum)

    def settings(self) -> dict[str, Any]:
        plain = "epochs", "preset", "batch", "batch_mode", "global_batch"
        return {
            **super().settings(),
            "clip_norm": self.recipe.clip_norm,
            **self.axis_sizes,
            "follows_preset": self.recipe.takes_context,
            **{name: getattr(self, name) for name in (*plain, *OPTIONAL)},
        }

    def baseline(self) -> Self:
        alone: dict[str, object] = {"topology": ONE_DEVICE, "one_process": False}
        alone |= {"deepspeed_config": None, "known_fault": None, **Axes().axis_sizes}
        single = self.model_copy(update={"strategy": find_strategy(BASELINE_STRATEGY), **alone})
        smallest = self.recipe.smallest_batch(self.grad_accum)
        return single.with_batch(smallest) if self.largest_batch else single

    def with_batch(self, batch: int) -> Self:
        return self.model_copy(update={"batch": batch})

    def samples_offered(self, dataset_size: int) -> int:
        """The samples of an epoch, before a last incomplete global batch is dropped."""
        return min(dataset_size, self.steps * self.batch) if self.steps else dataset_size

    def all_steps(self, dataset_size: int) -> int:
        """Of a timed run: the warm-up, the epochs, and the checked steps after those."""
        return WARM_UP_STEPS + self.epochs * self.steps_per_epoch(dataset_size) + CHECKED_STEPS

    def steps_per_epoch(self, dataset_size: int) -> int:
        return self.samples_offered(dataset_size) // self.global_batch
