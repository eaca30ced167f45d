"""Training steps under the counters, and on request under the gradient audit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from epochbench.engines.objective import Objective
from epochbench.engines.strategy import ShowGradient
from epochbench.worker.rank import Rank
from epochbench.worker.schedule import Schedule
from epochbench.worker.verify import invariants
from epochbench.worker.verify.audit import UNREADABLE, Audit, AuditedStep
from epochbench.worker.verify.counters import Counters
from epochbench.worker.verify.findings import NONE_FINITE, Findings
from epochbench.worker.verify.passes import Passes
from epochbench.worker.verify.tolerance import Tolerance


class CheckedTraining:
    def __init__(self, rank: Rank, model: Objective | None = None) -> None:
        """Sets the engine up."""
        model = model or rank.build_model()
        self.rank, self.passes = rank, Passes(model)
        tolerance = Tolerance.of(model, rank.case)
        modes = {module: module.training for module in model.modules()}
        self.gradient_bytes = sum(w.nbytes for w in model.trainable() if not is_lazy(w))
        rank.set_up_for_training(model)
        self.passes.follow_sharding(model)
        self.counters = Counters(rank.strategy, modes)
        self.audits: list[AuditedStep] = []
        self._audit = Audit(rank, self.passes, tolerance.audit)
        self._schedule = Schedule(rank.strategy.optimizer, rank.workload, rank.case.epochs)
        self._counting = ExitStack()
        self._counting.enter_context(self.counters.counting(self.passes))

    def step(self, batches: Iterator[Any], epochs_done: float | None) -> Tensor:
        """With no place in the schedule, the learning rate is 0 and `after_step` is left out."""
        counters = self.counters
        counters.begin_step(
            sets_rates=self._schedule.follow(self.rank.strategy.optimizer, epochs_done)
        )
        loss = self.rank.step(map(counters.offer, batches))
        counters.end_step()
        if self.rank.workload.after_step and epochs_done is not None:
            with counters.accepting_changes():
                self.rank.after_step()
        return loss

    @contextmanager
    def audited(self, show: ShowGradient | None = None) -> Iterator[AuditedStep]:
        """Surrounds one step."""
        with self._audit.step(self.counters.steps + 1, show) as step:
            yield step
        self.audits.append(step)

    def stop_counting(self, findings: Findings) -> None:
        self._counting.close()
        self.counters.judge(findings, in_fp16=self.rank.case.numerics.scales_loss)

    def judge(self, findings: Findings, *, audits: bool) -> None:
        """At the end of a timed run."""
        self.stop_counting(findings)
        for step in self.audits:
            findings.inexact(step.fault)
            if step.difference is not None:
                findings.measured(step.difference)
        if findings.difference is not None:
            findings.checks.append("gradient audit")
        elif audits:
            is_read = all(step.applied.known.any() and step.scale for step in self.audits)
            overflows = is_read or self.counters.skipped_steps() >= len(self.audits)
            findings.not_verified(NONE_FINITE if overflows else UNREADABLE)
        if self.rank.info.ranks > 1 and not findings.approximate:
            findings.checks.append("replicas")
            findings.wrong(invariants.replicas(self.rank, "at the end of training"))
