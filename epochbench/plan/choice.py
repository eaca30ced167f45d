"""The settings that `--strategy auto` chooses. None of them changes the global batch."""

from pydantic import ConfigDict, Field

from epochbench.plan.case import Case
from epochbench.plan.layout import Axes
from epochbench.plan.source import find_strategy

_DDP_BUCKET_MIB = 25  # torch's default


def ddp_bucket_mib(bucket_scale: float) -> int | None:
    """None leaves torch's default, which also makes the first bucket small."""
    return None if bucket_scale == 1 else round(_DDP_BUCKET_MIB * bucket_scale)


class Choice(Axes):
    model_config = ConfigDict(extra="allow")  # a later release's settings are kept

    strategy: str
    micro_batch: int = Field(gt=0)
    grad_accum: int = Field(gt=0)
    activation_checkpointing: bool = False
    bucket_scale: float = Field(1, gt=0)
    reshards: bool = True

    @classmethod
    def of(cls, case: Case) -> "Choice":
        settings = {name: getattr(case, name) for name in cls.model_fields}
        return cls(**settings | {"strategy": case.strategy.name})

    @classmethod
    def plain(cls, auto: Case, strategy: str = "ddp") -> "Choice":
        """The strategy with the settings as they were given."""
        return cls.of(auto).model_copy(update={"strategy": strategy})

    @property
    def name(self) -> str:
        parts = [f"{self.strategy} with micro-batch {self.micro_batch}"]
        if self.grad_accum > 1:
            parts.append(f"{self.grad_accum} passes a step")
        if self.activation_checkpointing:
            parts.append("checkpointing")
        if self.bucket_scale != 1:
            parts.append(f"buckets x{self.bucket_scale:g}")
        if not self.reshards:
            parts.append("no resharding")
        return ", ".join(parts)

    def applied_to(self, auto: Case) -> Case:
        """The case that trains with these settings, on the same steps as `auto`."""
        changes = self.model_dump(exclude={"micro_batch"})
        changes["strategy"] = find_strategy(self.strategy)
        changes["baseline_pass"] = auto.batch // auto.grad_accum
        if not self.strategy.startswith("deepspeed"):
            changes["deepspeed_config"] = None
        case = auto.model_copy(update=changes)
        if auto.batch_mode == "global" or case.ranks_per_batch == 1:
            return case
        # Ranks that take the same samples must take those of all their devices.
        steps = auto.steps and auto.steps // auto.topology.devices * case.layout.replicas
        batch = auto.batch * case.ranks_per_batch
        return case.model_copy(update={"batch": batch, "steps": steps})
