"""A case that runs a user's script. The script has its own model, batch and epochs."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Discriminator, Tag, model_validator

from epochbench.plan.case import BASELINE_STRATEGY, CHECKED_STEPS, WARM_UP_STEPS, BaseCase, Case
from epochbench.plan.layout import Axes
from epochbench.plan.script import Script
from epochbench.plan.settings import OptionalSettings
from epochbench.plan.source import find_strategy
from epochbench.plan.topology import ONE_DEVICE


class ScriptCase(BaseCase):
    model_config = ConfigDict(extra="allow")  # format 1 allows a workload's settings here too

    epochs: ClassVar[int] = 1  # its timed steps

    model: Script
    steps: int
    file_digest: str

    @model_validator(mode="before")
    @classmethod
    def _with_digest_from_recipe(cls, stored: Any) -> Any:
        """Format 1 allows it there."""
        recipe = stored.get("recipe") if isinstance(stored, dict) else None
        if isinstance(recipe, dict):
            return {"file_digest": recipe.get("file_digest"), **stored}
        return stored

    @property
    def id(self) -> str:
        head = self.model.name, self.strategy.name, self.device, str(self.topology)
        return "-".join([*head, *self._optional_settings.labels("work", "method")])

    @property
    def ranks(self) -> int:
        return self.topology.devices

    @property
    def steps_needed(self) -> int:
        return WARM_UP_STEPS + self.steps + CHECKED_STEPS

    def work(self, data_id: str, dataset_size: int) -> str:
        return f"{self.model.name} script {data_id} steps={self.steps}"

    def settings(self) -> dict[str, Any]:
        """A saved run has the same fields for every case."""
        known_by_running = "preset", "batch", "batch_mode", "global_batch", "precision", "clip_norm"
        return {
            **super().settings(),
            **Axes().axis_sizes,
            **dict(self._optional_settings),
            **dict.fromkeys(known_by_running),
            "epochs": self.epochs,
            "follows_preset": False,
        }

    def baseline(self) -> Self:
        """The same script on one device."""
        single = find_strategy(BASELINE_STRATEGY)
        return self.model_copy(update={"strategy": single, "topology": ONE_DEVICE})

    @property
    def _optional_settings(self) -> OptionalSettings:
        return OptionalSettings(steps=self.steps, memory_limit=self.memory_limit)


def _kind(case: Any) -> str:
    if isinstance(case, dict):
        model = case.get("model")
        return "script" if isinstance(model, dict) and model.get("script") else "workload"
    return "script" if isinstance(case, ScriptCase) else "workload"


AnyCase = Annotated[
    Annotated[Case, Tag("workload")] | Annotated[ScriptCase, Tag("script")], Discriminator(_kind)
]
