"""The base of every strategy: a Lightning Fabric environment around an `Objective`."""

from collections.abc import Callable, Iterator, MutableMapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies import Strategy as FabricStrategy
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from epochbench.accelerator import accelerator_for
from epochbench.accelerator.torch_private import whole
from epochbench.engines import checkpoints, explanations, fabric_private
from epochbench.engines.building import optimizers
from epochbench.engines.checkpoints import LoopState
from epochbench.engines.footprint import Footprint
from epochbench.engines.hazards import WeightUse
from epochbench.engines.objective import Objective
from epochbench.plan.case import Case
from epochbench.plan.hazard import Hazard
from epochbench.plan.layout import Axes, RankInfo
from epochbench.results.engine_settings import EngineSettings
from epochbench.workload import Workload

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
ShowGradient = Callable[[str, Tensor | None], None]  # a parameter's name, and its gradient if any
MarkPhase = Callable[[str], AbstractContextManager[object]]  # surrounds a named part of a step


class Strategy:
    """A subclass gives `fabric_strategy`, and overrides whatever its engine does differently.

    The default process group is ready before `start`.
    """

    one_process: ClassVar[bool] = False  # a single rank drives all of the case's devices
    takes_deepspeed_config: ClassVar[bool] = False
    approximate: ClassVar[bool] = False  # the updates are not the baseline's, by design
    has_bf16_mode: ClassVar[bool] = False  # the engine's own, for --precision bf16-native
    splits_model: ClassVar[bool] = False  # so the planner builds the model, for `split_obstacle`
    footprint: ClassVar[type[Footprint] | None] = None  # None: the planner declines
    # The strategy shards each module that `objective.materialising()` yields.
    # This is not inherited, as a subclass may read the weights.
    takes_meta_model: ClassVar[bool] = False
    # Slow modules that the engine imports only as it sets up. The agent imports them once.
    late_imports: ClassVar[tuple[str, ...]] = ()

    fabric: Fabric
    objective: Objective
    model: Any  # the objective, as the engine wraps it
    optimizer: Optimizer
    clip_norm: float | None
    optimizer_class: type | None = None  # the workload's, before any engine has wrapped it
    optimizer_is_elementwise = False
    hazards: tuple[Hazard, ...] = ()  # what `wrap` must allow for

    def __init__(
        self, case: Case, workload: Workload, rank_info: RankInfo, device: torch.device
    ) -> None:
        self.case = case
        self.workload = workload
        self.rank_info = rank_info
        self.device = device
        self.accelerator = accelerator_for(rank_info)
        self.scaler = torch.amp.GradScaler(device.type, enabled=case.numerics.scales_loss)

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        """Why this strategy cannot run the case. Raise `InputError` to refuse the whole run."""
        return None

    @classmethod
    def known_fault(cls, case: Case) -> str | None:
        """What the engine's installed release gets wrong in this case. It is then not verified."""
        return None

    @classmethod
    def axes(cls, case: Case) -> Axes:
        """How it divides the case's ranks. By default, all are data-parallel."""
        return Axes()

    @classmethod
    def split_obstacle(cls, case: Case, network: nn.Module, workload: Workload) -> str | None:
        """Why a strategy that `splits_model` must skip the case. `network` has no weights."""
        return None

    @classmethod
    def in_bf16(cls, case: Case) -> bool:
        return cls.has_bf16_mode and case.numerics.is_native

    def needs_like_passes(self) -> bool:
        """Whether ranks that call different modules could wait for each other in the engine."""
        return False

    def must_allow_for(self, hazard: Hazard, objective: Objective) -> bool:
        """Whether `wrap` would set the engine up otherwise with this among its `hazards`."""
        return False

    def obstacle(self, use: WeightUse, objective: Objective) -> str | None:
        """Why the engine cannot train a model that uses its weights so, and what to do."""
        return None

    def remarks(self) -> list[str]:
        """For the user, on how the engine was set up."""
        return []

    def fabric_strategy(self) -> FabricStrategy:
        raise NotImplementedError(f"{type(self).__name__} must define fabric_strategy()")

    def start(self) -> None:
        # To Fabric each rank is a node with one device, which holds whichever GPUs a task sees.
        # Its precision stays fp32: the objective does the autocasting.
        self.fabric = Fabric(
            accelerator=self.case.device,
            devices=list(self.rank_info.gpus) or 1,
            num_nodes=self.rank_info.ranks,
            strategy=self.fabric_strategy(),
            plugins=[_RankEnvironment()],
        )
        self.fabric.launch()

    @property
    def rank(self) -> int:
        return self.fabric.global_rank

    @property
    def world_size(self) -> int:
        return self.fabric.world_size

    def setup(
        self, objective: Objective, make_optimizer: MakeOptimizer, clip_norm: float | None
    ) -> None:
        def make(weights: list[nn.Parameter]) -> Optimizer:
            optimizer = make_optimizer(weights)
            self.optimizer_class = type(optimizer)
            self.optimizer_is_elementwise = optimizers.is_elementwise(optimizer)
            return optimizer

        self.objective = objective
        self.clip_norm = clip_norm
        self.model, self.optimizer = self.wrap(objective, make)
        self._forward = fabric_private.without_wrapper(self.model)

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        model = self.fabric.setup_module(objective)
        return model, make_optimizer(objective.trainable())

    def forward_backward(self, batches: Iterator[Any], phase: MarkPhase) -> Tensor:
        """All the passes of one step, over its `grad_accum` micro-batches. Returns their mean loss.

        It must leave that mean's gradient for `step`. `phase` marks "data", "forward" and
        "backward" for the profile, and for telling which rank is behind. An override must read all
        micro-batches, and take them forward in order. The planner gives no estimate for it.
        """
        micro_batches = self.case.grad_accum
        losses = []
        for number in range(1, micro_batches + 1):
            with phase("data"):
                batch = next(batches)
            with self.micro_step(last=number == micro_batches):
                with phase("forward"):
                    loss = self.forward(batch)
                with phase("backward"):
                    self.backward(loss if micro_batches == 1 else loss / micro_batches)
            losses.append(loss.detach())
        return losses[0] if micro_batches == 1 else torch.stack(losses).mean()

    def micro_step(self, *, last: bool) -> AbstractContextManager[object]:
        """Surrounds a forward and backward pass. Only a step's last pass must communicate."""
        return nullcontext()

    def forward(self, batch: Any) -> Tensor:
        loss: Tensor = self._forward(batch)
        return loss

    def backward(self, loss: Tensor) -> None:
        scaled = self.scaler.scale(loss)
        if self._needs_fabrics_backward:
            self.fabric.backward(scaled)
        else:
            scaled.backward()

    @cached_property
    def _needs_fabrics_backward(self) -> bool:
        """Where Fabric adds nothing to it, calling through Fabric only slows a short step."""
        return fabric_private.adds_to_backward(self.fabric)

    def step(self) -> None:
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            self.clip(self.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def clip(self, norm: float) -> None:
        nn.utils.clip_grad_norm_(self.objective.trainable(), norm)

    def evaluate(self, batch: Any) -> Any:
        """What the workload's `evaluate` gives. It is read only on ranks that have the loss."""
        return self.objective(batch)

    def measuring(self, readings: MutableMapping[str, int | float]) -> AbstractContextManager[None]:
        """Surrounds the timed epochs, and then adds the engine's own metrics by name."""
        return nullcontext()

    def editing_weights(self) -> AbstractContextManager[object]:
        """Surrounds the workload's `after_step`, which may read and change any weight."""
        return nullcontext()

    def explain(self, error: Exception) -> str | None:
        """The cause and the fix, if this is a known way for a workload to trip the engine up."""
        if not hasattr(self, "objective"):
            return None
        name = getattr(self.optimizer_class, "__name__", "")
        return explanations.of_optimizer(error, name, self.workload, self.objective) or (
            explanations.of_sparse_gradients(error, self.case, self.objective)
        )

    def synchronize(self) -> None:
        """Wait for work of the engine's own that a device synchronisation would not wait for."""

    def host_bytes(self, model_bytes: int, trained_bytes: int) -> float:
        """About how much of the host's memory a rank trains in with Adam, activations aside."""
        if self.accelerator.has_own_memory:
            return 0
        return model_bytes + 4 * trained_bytes  # gradients, their buckets, and two moments

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each of the objective's parameters, whole. All ranks call this together."""
        for name, parameter in self.objective.named_parameters():
            yield name, whole(parameter)

    @contextmanager
    def showing_gradients(self, show: ShowGradient) -> Iterator[None]:
        """Surrounds a step, and shows each gradient as it is applied: whole, unscaled and clipped.

        All ranks do this together. A later call for the same parameter replaces an earlier one.
        """
        names = {id(weight): name for name, weight in self.objective.named_parameters()}

        def before_step(optimizer: Optimizer, *_: object) -> None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for weight in weights:
                if id(weight) in names:
                    show(names[id(weight)], _applied_gradient(weight, scale))
                # An engine's wrapper may still reduce a gradient. The workload's class does not.
                if type(optimizer) is self.optimizer_class:
                    names.pop(id(weight), None)

        with register_optimizer_step_pre_hook(before_step):
            yield

    def save_checkpoint(self, folder: Path, loop_state: LoopState) -> None:
        """Writes all that a resume needs into an empty folder. All ranks call this together."""
        checkpoints.save(folder, self.objective, self.optimizer)
        self._save_own_state(folder, loop_state)

    def start_saving_checkpoint(
        self, folder: Path, loop_state: LoopState, group: ProcessGroup
    ) -> Future[Any]:
        """The same, but training goes on meanwhile. `group` is a gloo group for this alone."""
        self._save_own_state(folder, loop_state)
        return checkpoints.start_saving(folder, self.objective, self.optimizer, group)

    def load_checkpoint(self, folder: Path) -> LoopState:
        """In fresh processes, after `setup`. Returns the `loop_state` that this rank saved."""
        own = checkpoints.load_own(folder, self.rank_info.rank)
        checkpoints.load(folder, self.objective, self.optimizer, own["optimizer"])
        self.scaler.load_state_dict(own["scaler"])
        return dict(own["loop"])

    def loss_scaler_state(self) -> dict[str, Any]:
        """In the form of a GradScaler's state dict. It is empty unless the loss is scaled."""
        return self.scaler.state_dict()

    def _save_own_state(self, folder: Path, loop_state: LoopState) -> None:
        rest = checkpoints.rest_of(self.objective, self.optimizer)
        own = {"loop": loop_state, "scaler": self.loss_scaler_state(), "optimizer": rest}
        checkpoints.save_own(folder, self.rank_info.rank, own)

    def reports(self, step: Callable[[], None]) -> dict[str, str]:
        """Files for a profile, from the engine's own tools. All ranks may take one `step`."""
        return {}

    def setup_code(self) -> str | None:
        """Python that trains under this engine in a user's own script. Asked after `setup`."""
        return None

    def engine_settings(self) -> EngineSettings:
        """For `epochbench export`. Asked after `setup`."""
        return EngineSettings(
            block_classes=self.objective.block_classes,
            find_unused_parameters=self.workload.find_unused_parameters,
            allowances=tuple(self.remarks()) if self.hazards else (),
        )

    def close(self) -> None:
        pass


def _applied_gradient(weight: Tensor, scale: Tensor | None) -> Tensor | None:
    if weight.grad is None:
        return None
    gradient = whole(weight.grad)
    return gradient if scale is None else gradient / scale


class _RankEnvironment(TorchElasticEnvironment):
    """Reads the variables that torchrun would set, as `worker/group.py` has set them.

    Fabric's own SLURMEnvironment misreads node lists, and knows only one port for a job.
    """

    def node_rank(self) -> int:
        return self.global_rank()

    def local_rank(self) -> int:
        return 0
