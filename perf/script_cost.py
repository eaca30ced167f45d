"""What watching costs a script: its own clock under --script, against a copy that runs alone."""

import os
import subprocess
import sys
from statistics import geometric_mean, median

from perf import turns_script
from perf.common import bench, scratch, show

TURNS, ROUNDS = 40, 5  # several pairs of processes, as each has its own luck with its memory


def main() -> None:
    script, steps = turns_script.__file__, TURNS * turns_script.STEPS_A_TURN
    ratios, step_ms = [], []
    for _ in range(ROUNDS):
        with scratch() as folder:
            for name in ("watched", "alone"):
                os.mkfifo(folder / name)
            start = os.open(folder / "alone", os.O_RDWR)
            os.write(start, b".")
            copy = subprocess.Popen(
                [sys.executable, script, folder, "alone", "watched", f"{TURNS}"]
            )
            options = [f"--script={script} {folder} watched alone {TURNS}", "--topology=1x1"]
            options += [f"--allow-writes={folder}", "--threads=1", f"--steps={steps - 10}"]
            try:
                bench(folder, *options)
                copy.wait(timeout=60)
            finally:
                copy.kill()  # or it would wait for its turn for ever
            watched, alone = (
                list(map(float, (folder / f"{name}.txt").read_text().split()))[1 : TURNS - 1]
                for name in ("watched", "alone")
            )
        ratios.append(geometric_mean(w / a for w, a in zip(watched, alone, strict=True)))
        step_ms.append(median(alone) / turns_script.STEPS_A_TURN * 1e3)
    show("a step", step_ms, " ms")
    show("watching adds", [100 * (ratio - 1) for ratio in ratios], "%")
