"""Sees a strategy seed torch's generator, which the replay's own seeds would hide."""

from typing import Any

import torch
from torch import Tensor

from epochbench.engines.objective import Objective
from epochbench.results.findings import Finding, Findings
from epochbench.worker.rank import Rank
from epochbench.worker.verify.passes import Observer


class Seeding(Observer):
    """Make it after the engine's set-up. It must hear each pass before that is seeded."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._after_set_up = self._last_known = torch.initial_seed()
        self._of_strategy: list[int] = []

    def note_strategys_seed(self) -> None:
        """After code of the strategy's has run."""
        if torch.initial_seed() != self._last_known:
            self._of_strategy.append(torch.initial_seed())
        self.accept_seed()

    def accept_seed(self) -> None:
        """After code of the workload's or of ours has run."""
        self._last_known = torch.initial_seed()

    def before_forward(self, objective: Objective, batch: Any) -> None:
        if objective is self._rank.strategy.objective:  # else other threads are running already
            self.note_strategys_seed()

    def after_forward(self, batch: Any, loss: Tensor) -> None:
        self.accept_seed()

    def judge(self, findings: Findings) -> None:
        """For a model that draws random numbers. All ranks call this together."""
        rank, seeds = self._rank, self._of_strategy
        latest = seeds[-1] if seeds else self._after_set_up
        by_batch = rank.case.layout.one_per_batch(rank.group.gather(latest, int))
        if len(seeds) > 1 and len(set(seeds)) == 1:
            template = (
                "the strategy seeds torch with {seed} at every step, so each step draws the same "
                "random numbers."
            )
            findings.add(Finding.wrong("same seed at every step", template, seed=latest))
        elif len(set(by_batch)) < len(by_batch):
            findings.remarks.append(
                "the strategy seeds the ranks alike, so they draw the same random numbers"
            )
