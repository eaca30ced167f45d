"""The wall time of the commands that people type most."""

from perf.common import BIN, bench, scratch, seconds_of, show

ROUNDS = 2


def main() -> None:
    for name, argument in ("epochbench", "--help"), ("pytest-benchmark", "compare"):
        show(f"{name} {argument}", [seconds_of(BIN / name, argument) for _ in range(9)], " s")
    for options in ("-k", "ddp"), ():
        with scratch() as folder:
            times = [bench(folder, *options)[0] for _ in range(ROUNDS)]
        show(" ".join(["pytest bench", *options]), times, " s")
