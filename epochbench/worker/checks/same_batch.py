"""Ranks that split a layer, a sequence or a pipeline each load the batch, and must get the same.

The replay seeds every pass, so only the timed run can show randomness that follows no seed.
"""

from typing import Any

from epochbench.results.findings import Finding, Findings
from epochbench.worker.checks import Check
from epochbench.worker.data import identity
from epochbench.worker.events import Source


class SameBatch(Check):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._batches: list[identity.Batch] = []

    def after_fetch(self, batch: Any) -> None:
        if self.source.batch_leader is not None:
            self._batches.append(identity.signature_of(batch))

    def judge(self) -> Findings:
        group, leader = self.source.group, self.source.batch_leader
        if leader is None:
            return Findings()
        expected = group.gather(self._batches, list[identity.Batch])[leader]
        fault = None
        if identity.differing_tensors(self._batches, expected):
            fault = Finding.wrong(
                "batches differ in a group",
                "ranks {leader} and {rank} work on one batch together, and loaded different ones. "
                "Draw the data's random numbers from torch's, NumPy's or Python's global "
                "generator.",
                leader=leader,
                rank=group.rank,
            )
        findings = Findings(checks=["same batch"])
        findings.add(group.first_finding(fault))
        return findings


check = SameBatch
