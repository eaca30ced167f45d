"""What one rank saw of the updates that follow a checkpoint, in a form that can be compared."""

from pydantic import Field

from epochbench.record import Record

COMPARED_UPDATES = 3

# Stands for a tensor: its number of elements, their sum of squares, and then random projections.
Sketch = tuple[float, ...]
Sketches = dict[str, Sketch]


class Update(Record):
    weights_before: Sketches
    weights_after: Sketches
    # Before the update. Only an optimizer's first update in a trace has it.
    optimizer_state: Sketches = Field(default_factory=dict)
    rates: tuple[float, ...]  # of each parameter group
    inputs: tuple[str, ...]  # a digest for each pass since the last update


class Trace(Record):
    """Apart from `updates` and `drawn_from`, it is the state before the first forward pass."""

    updates: tuple[Update, ...]
    buffers: Sketches
    unstored_buffers: Sketches  # those that a state dict leaves out
    loss_scaler: dict[str, float]
    random_state: dict[str, str]  # a digest for each generator
    drawn_from: frozenset[str]  # the generators that the updates' passes used
    epsilon: float  # of the coarsest type that it computes in
