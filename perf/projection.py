"""How often the interval projected from a tenth of an epoch holds the time of the whole epoch.

The two run in fresh processes, one after the other. The models take turns, so that each is spread
over the same minutes.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from epochbench.results.result import Result
from perf import direct
from perf.common import scratch

ROUNDS = 12

STEADY = """
import time, torch
from epochbench import Workload

def loss(model, batch):
    time.sleep(0.004)
    return model(batch[0]).square().mean()

workload = Workload(
    model=lambda: torch.nn.Linear(8, 1),
    dataset=lambda: torch.utils.data.TensorDataset(torch.randn(1200, 8)),
    loss=loss,
    batch_size=4,
)
"""
# With each model, what gives it about a hundred steps or more.
MODELS = {
    "{folder}/steady.py": {},
    "mnist_rnn": {"--preset": "standard", "--batch-mode": "strong"},
    "causal_lm": {"--preset": "quick", "--batch": "2"},
    "bert_qa": {"--preset": "quick", "--batch": "2"},
}
ALIKE = {"--strategy": "ddp", "--topology": "1x2", "--threads": "1", "--epochs": "1"}


class Trial(NamedTuple):
    error: float
    is_inside: bool
    width: float


def pairs() -> Iterator[tuple[Result, Result]]:
    with scratch() as folder, ExitStack() as runs:
        (folder / "steady.py").write_text(STEADY)
        typed = (ALIKE | own | {"--model": m.format(folder=folder)} for m, own in MODELS.items())
        plans = [runs.enter_context(direct.planned(folder, options)) for options in typed]
        for run, cases in plans * ROUNDS:
            for case in cases:
                tenth = case.steps_per_epoch(run.data_for(case).samples) // 10
                cut = case.model_copy(update={"steps": tenth})
                yield direct.train(run, cut), direct.train(run, case)


def trial(cut: Result, whole: Result) -> Trial:
    assert cut.projection
    assert cut.projection.total_interval
    epochs, _, seconds, _ = cut.projection
    (low, high), true = cut.projection.total_interval, whole.epoch_seconds * epochs
    return Trial(abs(seconds / true - 1), low <= true <= high, high / seconds)


def main() -> None:
    trials = defaultdict(list)
    for cut, whole in pairs():
        trials[whole.case.model.name].append(trial(cut, whole))
    for name, found in {**trials, "all": [t for own in trials.values() for t in own]}.items():
        errors, inside, widths = zip(*found, strict=True)
        print(
            f"  {name}: inside in {sum(inside)} of {len(found)}, median error "
            f"{median(errors):.1%}, median interval {median(widths):.2f}x each way"
        )
