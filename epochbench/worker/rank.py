"""What the timed run, the check and the profile share: a rank's set-up, and one training step."""

import itertools
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epochbench import tasks
from epochbench.accelerator import Accelerator, accelerator_for
from epochbench.engines.explanations import names_of
from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MarkPhase, Strategy
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.case import Case
from epochbench.plan.layout import RankInfo
from epochbench.worker import group, loading
from epochbench.worker.data.batches import Batches, open_batches
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.data.streams import Stream
from epochbench.worker.data.tokens import TokenCounter
from epochbench.workload import Workload


@dataclass(frozen=True)
class Rank:
    case: Case
    info: RankInfo
    accelerator: Accelerator
    heartbeat: Heartbeat
    group: group.Group
    workload: Workload
    strategy: Strategy
    batches: Batches
    sampler: Sampler
    tokens: TokenCounter
    remarks: list[str]  # for the user, on how the case ran
    is_surveyed: bool

    def build_model(self, *, on_meta: bool = False) -> Objective:
        """Every rank gets the same weights. After that, each `dp_rank` has its own seed.

        A model from the meta device stays there if the strategy can take that, or with `on_meta`.
        """
        loading.seed_everything(self.case.seed)
        on_meta = on_meta or vars(type(self.strategy)).get("takes_meta_model", False)
        in_bf16 = self.strategy.in_bf16(self.case)
        model = Objective(self.workload, self.case, on_meta=on_meta, in_bf16=in_bf16)
        self.restore_precision()
        dp_rank = self.case.layout.dp_rank(self.info.rank)
        loading.seed_everything((self.case.seed + 1) * 1_000_003 + dp_rank)
        return model

    def set_up_for_training(self, model: Objective) -> None:
        self.remarks.extend(_remarks_on(model, self.case, self.info))
        self.strategy.setup(model, model.make_optimizer, self.workload.clip_norm)
        self.remarks.extend(self.strategy.remarks())
        self.restore_precision()
        if self.case.compile:
            model.network.compile()

    def restore_precision(self) -> None:
        """After a user's code has run, since that may have set torch's global switches."""
        self.remarks.extend(_restore_precision(self.accelerator, self.case))

    def end_first_step(self) -> None:
        """Kernels are tuned in the first step alone, or each new shape would hold up an epoch."""
        self.accelerator.stop_tuning()
        self.restore_precision()

    def weighted(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Weights each pass's loss by its tokens. The batches for `step` must come through this."""
        objective = self.strategy.objective
        return self.tokens.weighting(objective, batches) if self.workload.tokens else batches

    def step(
        self,
        batches: Iterator[Any],
        phase: MarkPhase = nullcontext,
    ) -> Tensor:
        """One optimizer step over the next `grad_accum` batches. Returns their mean loss."""

        def ticking_phase(name: str) -> AbstractContextManager[object]:
            if name != "data":
                self.heartbeat.tick()  # the ticks tell which rank is behind when the others wait
            return phase(name)

        micro_batches = itertools.islice(batches, self.case.grad_accum)
        loss = self.strategy.forward_backward(micro_batches, ticking_phase)
        if list(micro_batches):
            raise InputError(
                f"{self.case.strategy.name}: forward_backward() left some of the step's "
                f"{self.case.grad_accum} micro-batches unread. It must train on all of them."
            )
        with ticking_phase("optimizer"):
            self.strategy.step()
        return loss.detach()

    def after_step(self) -> None:
        if self.workload.after_step:
            with torch.no_grad(), self.strategy.editing_weights():
                self.workload.after_step(self.strategy.objective.network)


def _restore_precision(accelerator: Accelerator, case: Case) -> list[str]:
    """Returns the remark, if there was anything to undo."""
    changed = accelerator.restore_precision(case.precision)
    if not changed:
        return []
    return [
        f"the model's or strategy's code sets torch's precision for {', '.join(changed)}. That "
        f"was undone, and the case ran in {case.precision}. Use --precision to change it"
    ]


def _remarks_on(model: Objective, case: Case, info: RankInfo) -> Iterator[str]:
    if case.numerics.is_native and not model.in_bf16:
        yield "its engine has no bf16 mode of its own, so it ran under autocast, as with bf16"
    dtypes = {weight.dtype for weight in model.trainable()} - {torch.float32}
    if case.numerics.casts_weights:
        dtypes.discard(torch.bfloat16)
    if dtypes:
        yield f"it trains weights in {names_of(dtypes)}, which --precision does not change"
    if len(info.gpus) > 1 and model.has_convolutions():
        yield (
            "cuDNN is not tuned here, but it is for the baseline, so the speedup may be too low. "
            "Use ddp to tune both"
        )


@contextmanager
def start(task: tasks.RankTask, heartbeat: Heartbeat) -> Iterator[Rank]:
    case = task.case
    info = task.rank_info
    accelerator = accelerator_for(info)
    accelerator.claim(case.precision)
    with group.joined(accelerator) as peers:
        heartbeat.enter(Stage.LOADING_DATA)
        workload = loading.load_workload(case.model.path, case.context)
        loading.seed_everything(0)
        batches: Batches = (
            Stream(workload, case, accelerator, peers)
            if task.data.is_stream
            else open_batches(task.data, workload.dataset, workload, accelerator)
        )

        heartbeat.enter(Stage.SETTING_UP)
        engine = loading.load_strategy(case.strategy.path)
        strategy = engine(case, workload, info, accelerator.device)
        strategy.hazards = task.hazards or ()
        # Fabric reads the precision as it starts, and raises if a file has set only part of it.
        remarks = _restore_precision(accelerator, case)
        if task.data.remark:
            remarks.append(task.data.remark)
        strategy.start()
        # The engine's own idea of its rank picks the samples, so that the audit can catch it out.
        sampler = Sampler(case, task.data.samples, strategy.rank, is_stream=task.data.is_stream)
        with _explained_by(strategy):
            yield Rank(
                case=case,
                info=info,
                accelerator=accelerator,
                heartbeat=heartbeat,
                group=peers,
                workload=workload,
                strategy=strategy,
                batches=batches,
                sampler=sampler,
                tokens=TokenCounter(case, accelerator.device),
                remarks=remarks,
                is_surveyed=task.hazards is not None,
            )
        strategy.close()


@contextmanager
def _explained_by(strategy: Strategy) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = strategy.explain(error)
        if not cause:
            raise
        traceback.print_exception(error)  # for the rank's log
        path = strategy.case.model.path
        frame = loading.last_frame_in(path, error)
        where = f"{path.name}, line {frame.lineno}: " if frame else ""
        raise InputError(where + cause) from error
