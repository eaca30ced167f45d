"""How the time of `epochbench report` grows, over copies of the saved example run's cases."""

import copy
import itertools
import json
from pathlib import Path

from epochbench import locations
from perf.common import BIN, scratch, seconds_of, show

CASES = 100
EXAMPLE = next(locations.ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json"))


def write_runs(folder: Path, count: int) -> None:
    """Each run is on hardware of its own, so that no case merges with another."""
    example = json.loads(EXAMPLE.read_text())
    for number in range(count):
        cases = map(copy.deepcopy, itertools.cycle(example["benchmarks"]))
        benchmarks = list(itertools.islice(cases, CASES))
        for index, benchmark in enumerate(benchmarks):
            benchmark["param"] += f"-{index}"
            benchmark["extra_info"]["hardware"] = f"machine {number}"
            benchmark["extra_info"]["topology"] = f"{1 + index // len(example['benchmarks'])}x2"
        content = json.dumps(example | {"benchmarks": benchmarks}, indent=2)
        (folder / f"{number:04}_copy.json").write_text(content)


def main() -> None:
    for count in (50, 100, 200):
        with scratch() as folder:
            write_runs(folder, count)
            for form in ("terminal", "csv", "html"):
                command = BIN / "epochbench", "report", f"--format={form}", f"--storage={folder}"
                show(f"{count} runs, {form}", [seconds_of(*command) for _ in range(2)], " s")
