"""DeepSpeed ZeRO: optimizer state (stage 1), gradients (2) and weights (3) divided among ranks."""

import copy
import io
import math
import pprint
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.profiling.flops_profiler import FlopsProfiler
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from lightning.fabric.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from epochbench.accelerator import ACCELERATORS
from epochbench.accelerator.torch_private import builtin_linear, version_of
from epochbench.engines import (
    checkpoints,
    deepspeed_private,
    explanations,
    hazards,
    setup_code,
    unused_weights,
    versions,
    zero_config,
    zero_footprint,
    zero_leaves,
)
from epochbench.engines.building import optimizer_trials
from epochbench.engines.checkpoints import LoopState
from epochbench.engines.deepspeed_private import LossScale, get_zero_config, see_memory_usage
from epochbench.engines.fabric_private import DeepSpeedOnAnyDevice, KeepingWeightTypes
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer, ShowGradient, Strategy
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.plan.hazard import Hazard, shown
from epochbench.results.engine_settings import EngineSettings

# What operators say of the empty tensor that stands for a partitioned weight.
_EMPTY_WEIGHT = re.compile(r"\(0\)|\[0\]|size 0|'weight' must be 2-D|must be a matrix, got 1-D")
_ABOUT_TYPES = re.compile(r"dtype|(data|scalar|same) type|complex", re.IGNORECASE)
_TYPES = {torch.float32, torch.bfloat16, torch.float16}


class Zero(Strategy):
    stage: ClassVar[int]
    offload: ClassVar[bool] = False
    takes_deepspeed_config = True
    has_bf16_mode = True
    footprint = zero_footprint.ZeroFootprint
    late_imports = "epochbench.engines.deepspeed_import", *deepspeed_private.LAZY_IMPORTS

    @classmethod
    def config(cls, case: Case, clip_norm: float | None, parameters: int) -> zero_config.Config:
        return zero_config.build(
            case, stage=cls.stage, offload=cls.offload, clip_norm=clip_norm, parameters=parameters
        )

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        too_old = versions.fault_of("lightning", "2.6", "cannot set DeepSpeed up this way")
        if too_old:
            return too_old
        if cls.offload and zero_config.has_bf16_state(case):
            return (
                "DeepSpeed offloads a state in bf16 only for its own CPU Adam, and not for the "
                "workload's optimizer. Use --precision bf16-native"
            )
        if case.deepspeed_config is not None:  # refuse a bad config now, before any training
            config = cls.config(case, case.recipe.clip_norm, parameters=0)
            try:
                get_zero_config(config)
            except (ValueError, AssertionError) as error:
                raise InputError(f"--deepspeed-config: DeepSpeed refuses it. {error}") from None
        return None

    @classmethod
    def known_fault(cls, case: Case) -> str | None:
        over_gloo = ACCELERATORS[case.device].backend == "gloo"
        faults = [
            (cls.stage == 3 and over_gloo, "0.19.8", "can read weights before they are gathered"),
            (case.numerics.scales_loss, "0.19.8", "does not skip a step that overflows in fp16"),
            (cls.stage == 2 and case.grad_accum > 1, "0.18.3", "accumulates gradients wrongly"),
        ]
        for applies, fixed_in, fault in faults:
            if applies and versions.is_older("deepspeed", fixed_in):
                return versions.fault_of("deepspeed", fixed_in, fault)
        return None

    def fabric_strategy(self) -> DeepSpeedStrategy:
        if self.accelerator.backend == "gloo":
            deepspeed_private.use_plain_gloo(self.case.topology.per_node)
        self._fabric_strategy = DeepSpeedOnAnyDevice(
            config={"zero_optimization": {"stage": self.stage}},
            precision=KeepingWeightTypes("32-true"),
        )
        return self._fabric_strategy

    def needs_like_passes(self) -> bool:
        return True

    def must_allow_for(self, hazard: Hazard, objective: Objective) -> bool:
        if self.workload.find_unused_parameters and hazards.is_inside_a_block(hazard, objective):
            return False
        if self.stage == 3:
            return True
        is_ordered = self.workload.find_unused_parameters  # outside the blocks too
        return hazard.is_about_order and (
            hazards.affects_blocks(hazard, objective) or not is_ordered
        )

    def obstacle(self, use: hazards.WeightUse, objective: Objective) -> str | None:
        if use.uneven and not self.workload.find_unused_parameters:
            return hazards.missing_setting(use.uneven, is_uneven=True)
        skips_blocks = any(
            hazard.kind == "varies" and hazards.affects_blocks(hazard, objective)
            for hazard in self.hazards
        )
        if not (skips_blocks and use.idle):
            return None
        return (
            f"the ranks call different blocks, and in some steps none uses "
            f"{shown(use.idle)}. ZeRO then gives it a gradient of 0, so the optimizer "
            "moves it, where the baseline's does not. Use ddp or fsdp."
        )

    def remarks(self) -> list[str]:
        if not self.hazards:
            return []
        if self.stage < 3:
            outcome = "gradients are reduced later, in one order on all ranks"
        elif self._gathers_whole_model():
            outcome = "the whole model is gathered for each pass, which takes more memory"
        else:
            outcome = "each block is gathered as one, as with find_unused_parameters"
        hazard = next(iter(self._outside_blocks()), self.hazards[0])
        return [f"{hazard.describe()}. So {outcome}"]

    def _outside_blocks(self) -> list[Hazard]:
        return [h for h in self.hazards if not hazards.is_inside_a_block(h, self.objective)]

    def _gathers_whole_model(self) -> bool:
        return self.stage == 3 and bool(self._outside_blocks())

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        objective.leave_weights_in_place()
        is_irregular = self.workload.find_unused_parameters or self.hazards
        if self._gathers_whole_model():
            zero_leaves.gather_whole(objective, self.device)
        elif is_irregular and self.stage == 3:
            zero_leaves.gather_blocks(objective.blocks)
        elif is_irregular:
            blocks = hazards.safe_blocks(objective, self.hazards)
            unused_weights.give_zero_gradients(objective, blocks)
        parameters = sum(weight.numel() for weight in objective.parameters())
        self._trained_dtypes = {weight.dtype for weight in objective.trainable()}
        config = self.config(self.case, self.clip_norm, parameters)
        if self.case.numerics.casts_weights and torch.float32 in self._trained_dtypes:
            config.pop("bf16", None)  # it would cast the adapters of a model file too
        self._fabric_strategy.config = config
        self._given_config = copy.deepcopy(config)
        optimizer = make_optimizer(objective.trainable())
        self._optimized = {
            id(weight) for group in optimizer.param_groups for weight in group["params"]
        }
        self._dtypes = [weight.dtype for weight in objective.parameters()]
        if objective.is_on_meta():
            self._partition_as_built(objective)
        model, _ = self.fabric.setup(objective, optimizer, move_to_device=False)
        self.engine = self._fabric_strategy.model
        self._loss_scale = (
            LossScale(self.engine.optimizer) if self.case.numerics.scales_loss else None
        )
        return model, optimizer

    def _partition_as_built(self, objective: Objective) -> None:
        """As `zero.Init` does around a constructor."""
        first_weight: Any = None
        for module in objective.materialising():
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.to(self.device)
            weights = list(module.parameters(recurse=False))
            if not weights:
                continue
            if objective.in_bf16:
                for weight in weights:
                    weight.data = weight.data.bfloat16()
            if first_weight is None:
                first_weight = weights[0]
                config = self._fabric_strategy.config
                deepspeed.zero.Init(module, config_dict_or_path=config, dtype=first_weight.dtype)
            else:
                first_weight.convert_to_zero_parameters(weights)

    def micro_step(self, *, last: bool) -> AbstractContextManager[object]:
        self._is_last_pass = last
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        # The loss comes already divided by the number of micro-steps.
        self.fabric.backward(loss, scale_wrt_gas=False)
        if not self._is_last_pass:
            self.engine.step()  # before a step's last pass, this only counts

    def step(self) -> None:
        self.engine.step()
        if self._loss_scale:
            self._loss_scale.update()

    @contextmanager
    def editing_weights(self) -> Iterator[None]:
        weights = list(self.objective.parameters())
        trained = [weight for weight in weights if id(weight) in self._optimized]
        with deepspeed.zero.GatheredParameters(weights, modifier_rank=0):
            old_versions = list(map(version_of, trained))
            yield
            new_versions = list(map(version_of, trained))
        # A change through `.data` leaves the version as it was, so fp32 weights are always copied.
        # A 16-bit weight is copied only if it changed, as its master copy is more exact.
        for weight, old, new in zip(trained, old_versions, new_versions, strict=True):
            if new != old or weight.dtype == torch.float32:
                deepspeed_private.refresh_master_copy(weight)

    def explain(self, error: Exception) -> str | None:
        if not hasattr(self, "_dtypes"):  # before `wrap` gave the engine anything
            return None
        if explanations.is_from_optimizer(error) and optimizer_trials.needs_whole_weights(
            self.workload, self.objective.network
        ):
            name = getattr(self.optimizer_class, "__name__", "")
            return (
                f"the optimizer {name} needs each weight whole, and ZeRO flattens the matrices "
                "into one vector. Use ddp."
            )
        if self._is_about_types(error):
            return (
                f"it has weights in {explanations.names_of(self._dtypes)}, and ZeRO joins weights "
                "into vectors of one type: float32, bfloat16 or float16. Give them one such type, "
                "make a table of integers a buffer, or use ddp."
            )
        if self.stage < 3 or not _EMPTY_WEIGHT.search(str(error)):
            return super().explain(error)
        return (
            "a partitioned weight was read outside its module's forward pass, where ZeRO-3 leaves "
            "it empty. Move that code to the workload's after_step, or use deepspeed_zero2."
        )

    def _is_about_types(self, error: Exception) -> bool:
        is_usual = len(self._trained_dtypes) <= 1 and set(self._dtypes) <= _TYPES
        return not is_usual and bool(_ABOUT_TYPES.search(str(error)))

    def host_bytes(self, model_bytes: int, trained_bytes: int) -> float:
        return zero_footprint.host_bytes(
            model_bytes,
            trained_bytes,
            ranks=self.rank_info.ranks,
            stage=self.stage,
            offload=self.offload,
            is_gpu=self.accelerator.has_own_memory,
        )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        named = self.objective.named_parameters()
        for (name, parameter), dtype in zip(named, self._dtypes, strict=True):
            # Under stage 3 a parameter is empty unless gathered. Otherwise this does nothing.
            with deepspeed.zero.GatheredParameters(parameter):
                whole = parameter.detach().clone()
            if whole.dtype != dtype and id(parameter) in self._optimized:
                # The master copy is more exact. It is used for each element that it rounds to.
                master = safe_get_full_fp32_param(parameter).to(whole.device)
                whole = torch.where(master.to(whole.dtype) == whole, master, whole)
            yield name, whole.to(dtype)

    @contextmanager
    def showing_gradients(self, show: ShowGradient) -> Iterator[None]:
        """The workload's optimizer gets flat shards, so the gradients are read before its step."""
        zero = self.engine.optimizer
        clip_norm = self.engine.gradient_clipping()
        step = zero.step

        def gradients() -> Iterator[tuple[str, Tensor]]:
            for name, weight in self.objective.named_parameters():
                if id(weight) in self._optimized:
                    yield name, safe_get_full_grad(weight) / zero.loss_scale

        def show_and_step(*arguments: Any) -> None:
            factor = 1.0
            if clip_norm:
                norm = math.hypot(*(gradient.float().norm().item() for _, gradient in gradients()))
                factor = min(1.0, clip_norm / (norm + 1e-6))
            for name, gradient in gradients():
                show(name, gradient * factor)
            step(*arguments)

        with patch.object(zero, "step", show_and_step):
            yield

    def save_checkpoint(self, folder: Path, loop_state: LoopState) -> None:
        self.engine.save_checkpoint(str(folder))
        own = {"loop": loop_state, "scaler": self.loss_scaler_state()}
        checkpoints.save_own(folder, self.rank_info.rank, own)

    def load_checkpoint(self, folder: Path) -> LoopState:
        loaded_from, _ = self.engine.load_checkpoint(str(folder))
        if loaded_from is None:  # DeepSpeed only logs that
            raise InputError("DeepSpeed found no checkpoint that it can load.")
        own = checkpoints.load_own(folder, self.rank_info.rank)
        if self._loss_scale:
            self._loss_scale.load_state_dict(own["scaler"])
        return dict(own["loop"])

    def loss_scaler_state(self) -> dict[str, Any]:
        return self._loss_scale.state_dict() if self._loss_scale else {}

    def setup_code(self) -> str:
        return setup_code.deepspeed(self, pprint.pformat(self._given_config, sort_dicts=False))

    def engine_settings(self) -> EngineSettings:
        return super().engine_settings().model_copy(update={"deepspeed": self._given_config})

    def reports(self, step: Callable[[], None]) -> dict[str, str]:
        profiler = FlopsProfiler(self.objective, self.engine)
        output = io.StringIO()
        # Stage 3 swaps in a linear of its own, whose product the profiler would count twice.
        with redirect_stdout(output), patch("torch.nn.functional.linear", builtin_linear):
            see_memory_usage("Memory before the step", force=True)
            profiler.start_profile()
            # The profiler reports on one forward pass, and would add any later passes to it.
            stop = self.objective.register_forward_hook(lambda *_: profiler.stop_profile())
            step()
            stop.remove()
            profiler.print_model_profile(profile_step=self.engine.global_steps, top_modules=3)
            profiler.end_profile()
            see_memory_usage("Memory after the step", force=True)
        return {"profiler_ds.txt": output.getvalue()}
