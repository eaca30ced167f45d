"""The findings on scripts with a planted loss of time, and on the same scripts without it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from epochbench.report.split import describe
from epochbench.results.case_record import CaseRecord
from epochbench.results.split import Cause
from perf.capped_link import LAB, cluster
from perf.common import bench, scratch

SCRIPT = Path(__file__).with_name("slow_script.py")


class Planted(NamedTuple):
    arguments: str
    cause: Cause
    fixed: str = ""  # the arguments without the loss
    has_line: bool = True
    ranks: tuple[int, ...] = ()

    @property
    def line(self) -> int | None:
        lines = enumerate(SCRIPT.read_text().splitlines(), 1)
        comment = f"# {self.arguments.split()[0]}"
        return next(n for n, line in lines if line.endswith(comment)) if self.has_line else None

    def is_named_by(self, record: CaseRecord) -> bool:
        if not record.slowdowns:
            return False
        first = record.slowdowns[0]
        found = first.cause, first.line.number if first.line else None, first.ranks
        return found == (self.cause, self.line, self.ranks)


PLANTED = (
    Planted("loader", "data"),
    Planted("transform", "data"),
    Planted("logging", "own code", ranks=(0,)),
    Planted("upload", "own code", ranks=(1,)),
    Planted("forward", "own code", ranks=(1,)),
    Planted("garbage", "garbage collection"),
    Planted("barrier accumulate lengths", "barrier", "accumulate lengths"),
    Planted("all-reduce accumulate", "early all-reduce", "accumulate", has_line=False),
    Planted("lengths", "unequal inputs", "balanced", has_line=False),
)
SLOW_LINK = Planted("", "communication", has_line=False)


def run(folder: Path, arguments: str, topology: str, under: Sequence[str] = ()) -> CaseRecord:
    options = f"--script={SCRIPT} {arguments}", f"--topology={topology}", "--threads=1"
    _, saved = bench(folder, *options, "--steps=100", "--min-speedup=0", under=under)
    return next(record for record in saved.records if record.topology.devices > 1)


def across_nodes(rate: str) -> CaseRecord:
    with cluster(rate=rate) as folder:
        return run(folder, "", "2x1", [LAB, "run", "srun", "-N2"])


def judge(planted: Planted, slow: CaseRecord, fixed: CaseRecord) -> None:
    assert slow.epoch_seconds
    assert fixed.epoch_seconds
    measured = slow.epoch_seconds / fixed.epoch_seconds
    predicted = slow.slowdowns[0].speedup if slow.slowdowns else 1
    print(
        f"  {planted.arguments or 'slow link'}: named {planted.is_named_by(slow)}, predicted "
        f"{predicted:.2f}x, measured {measured:.2f}x, error of the gain "
        f"{(predicted - 1) / (measured - 1) - 1:+.0%}; {len(fixed.slowdowns)} findings once fixed",
        flush=True,
    )
    for slowdown in (*slow.slowdowns, *fixed.slowdowns):
        print(f"    {describe(slowdown)}")


def main() -> None:
    for planted in PLANTED:
        with scratch() as folder:
            slow = run(folder, planted.arguments, "1x2")
            judge(planted, slow, run(folder, planted.fixed, "1x2"))
    if os.geteuid() == 0 and shutil.which("slurmd"):
        judge(SLOW_LINK, across_nodes("200mbit"), across_nodes(""))
    else:
        print("  slow link: skipped, as the test cluster needs Slurm and root")
