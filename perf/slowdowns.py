"""The findings on scripts with a planted loss of time, and on the same scripts without it."""

import os
import re
import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from epochbench.plan.case import WARM_UP_STEPS
from epochbench.results.case_record import CaseRecord
from epochbench.results.speedup import speedup
from epochbench.results.split import Cause
from perf.capped_link import LAB, cluster
from perf.common import bench, scratch

SCRIPT = Path(__file__).with_name("slow_script.py")
STEPS = 100


class Planted(NamedTuple):
    arguments: str
    cause: Cause
    has_line: bool = True
    ranks: tuple[int, ...] = ()

    @property
    def line(self) -> int | None:
        if not self.has_line:
            return None
        lines = enumerate(SCRIPT.read_text().splitlines(), 1)
        comment = f"# {self.arguments.split()[0]}"
        return next(n for n, line in lines if line.endswith(comment))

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
    Planted("barrier accumulate varied lengths", "barrier"),
    Planted("all-reduce accumulate", "early all-reduce", has_line=False),
    Planted("lengths varied", "unequal inputs", has_line=False),
)
CLEAN = "", "varied", "accumulate"
SLOW_LINK = Planted("", "communication", has_line=False)


def run(folder: Path, arguments: str, topology: str, under: Sequence[str] = ()) -> CaseRecord:
    options = f"--script={SCRIPT} {arguments}", f"--topology={topology}", "--threads=1"
    _, saved = bench(folder, *options, f"--steps={STEPS}", "--min-speedup=0", under=under)
    return next(record for record in saved.records if record.topology.devices > 1)


def across_nodes(rate: str) -> CaseRecord:
    with cluster(rate=rate) as folder:
        return run(folder, "", "2x1", [LAB, "run", "srun", "-N2"])


def gain_by_its_own_clock(log: Path) -> float:
    """How much faster its timed steps would be if all were like those without the loss."""
    rows = re.findall(r"(?m)^step \d+ (True|False) (.*)$", log.read_text())
    timed = rows[WARM_UP_STEPS - 1 : WARM_UP_STEPS + STEPS]
    steps = [(end[0], float(end[1]) - float(start[1])) for start, end in pairwise(timed)]
    fixed = fmean(seconds for has_loss, seconds in steps if has_loss == "False")
    return fmean(seconds for _, seconds in steps) / fixed


def judge(planted: Planted, slow: CaseRecord, measured: float) -> None:
    predicted = slow.slowdowns[0].speedup if slow.slowdowns else 1
    print(
        f"  {planted.arguments or 'slow link'}: named {planted.is_named_by(slow)}, predicted "
        f"{predicted:.2f}x, measured {measured:.2f}x, error of the gain "
        f"{(predicted - 1) / (measured - 1) - 1:+.0%}",
        flush=True,
    )


def main() -> None:
    for planted in PLANTED:
        with scratch() as folder:
            slow = run(folder, f"{planted.arguments} turns", "1x2")
            judge(planted, slow, gain_by_its_own_clock(next(folder.glob("*/*-1x2-*/rank0.log"))))
    for arguments in CLEAN:
        with scratch() as folder:
            print(f"  clean {arguments}: {len(run(folder, arguments, '1x2').slowdowns)} findings")
    if os.geteuid() == 0 and shutil.which("slurmd"):
        capped, free = across_nodes("200mbit"), across_nodes("")
        judge(SLOW_LINK, capped, speedup(free, capped))
        print(f"  clean across nodes: {len(free.slowdowns)} findings")
    else:
        print("  slow link: skipped, as the test cluster needs Slurm and root")
