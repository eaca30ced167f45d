"""What each rank records of a script's first steps. Tensors and batches are trees on a tape."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from epochbench.plan.case import WARM_UP_STEPS
from epochbench.worker.script.tape import Tree

# Two steps show a script's models and loaders. The rest of the warm-up is replayed.
RECORDED_STEPS = range(3, WARM_UP_STEPS + 1)


class _Data(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Batch(_Data):
    tree: Tree
    size: int | None
    samples: Tree | None  # before they were collated


class Call(_Data):
    """Of a model that trains."""

    draws: Tree
    inputs: list[Tree]  # the tensors that need no gradient


class Pass(_Data):
    """All that leads up to one backward pass."""

    first_draws: Tree = None
    last_draws: Tree = None
    calls: list[Call] = Field(default_factory=list)
    targets: list[Tree] = Field(default_factory=list)  # data that met the models' outputs
    loss: float = 0
    tokens: int = 0  # that its loss is over, if that can be seen


class Gradients(_Data):
    """A `Reading`, as rows for the weights in `names`."""

    optimizer: int
    passes: int  # of the round, up to this update
    names: list[str]
    own: Tree
    reduced: Tree
    applied: Tree
    applied_norms: Tree
    clipped_from: Tree | None
    clips_own: bool
    weights_after: dict[str, Tree] = Field(default_factory=dict)  # if another optimizer follows


class Round(_Data):
    """A step, with the updates of any other optimizers that follow it."""

    weights: dict[str, Tree] = Field(default_factory=dict)  # at its start. Only rank 0 has them
    excerpts: dict[str, Tree] = Field(default_factory=dict)  # of those, before its first update
    buffers: dict[str, Tree] = Field(default_factory=dict)
    later_buffers: dict[str, Tree] = Field(default_factory=dict)  # as it first calls a model
    epoch: int = 0
    loss_scale: float | None = None
    batches: list[Batch] = Field(default_factory=list)
    passes: list[Pass] = Field(default_factory=list)
    gradients: list[Gradients] = Field(default_factory=list)
    shared_numbers: list[float] = Field(default_factory=list)  # that it gave to collectives
    shares_tensors: bool = False  # its loss may depend on other ranks' samples


class Change(_Data):
    """Of one weight, by one update."""

    before: Tree
    gradient: Tree | None
    after: Tree = None


class RecordedUpdate(_Data):
    optimizer: int
    step: int
    settings: Tree
    changes: dict[str, Change]
    is_whole: bool  # no weight was left out for its size


class Recording(_Data):
    """One rank's."""

    rounds: dict[int, Round] = Field(default_factory=dict)  # by step
    batches_per_step: int = 0
    batches_ahead: int = 0  # that the script fetches before it needs them
    passes_in_second_round: int = 0
    has_sync_batch_norm: bool = False
    seed: int = 0  # torch's, as the first weight was made
    obstacle: str | None = None  # why it cannot be replayed
    # Only rank 0 has these.
    first_draws: Tree = None
    start: dict[str, Tree] = Field(default_factory=dict)
    updates: list[RecordedUpdate] = Field(default_factory=list)

    def save(self, folder: Path, rank: int) -> None:
        (folder / f"rank{rank}.json").write_text(self.model_dump_json())


def load(folder: Path) -> list[Recording]:
    files = sorted(folder.glob("rank*.json"), key=lambda file: int(file.stem.removeprefix("rank")))
    return [Recording.model_validate_json(file.read_text()) for file in files]
