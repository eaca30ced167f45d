"""The commands that work on saved runs. None of them needs torch."""

import math
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from epochbench.errors import InputError


def _refuse_nan(value: float) -> float:
    """No figure exceeds it, and older releases of typer take it to be within any range."""
    if math.isnan(value):
        raise typer.BadParameter("nan is not a number.")
    return value


Storage = Annotated[Path, Option(help="pytest-benchmark's storage folder.")]
Percent = Annotated[float, Option(min=0, max=1000, metavar="PERCENT", callback=_refuse_nan)]
STORAGE = Path(".benchmarks")
_EXPECTATIONS = Path("bench/expectations.toml")
RUN = "A saved run's name, number or path."


def warn(message: str) -> None:
    from epochbench import text

    print(f"epochbench: {text.plain(message)}", file=sys.stderr)


def compare(
    old: Annotated[str, Argument(help=RUN)],
    new: Annotated[str, Argument(help=RUN)],
    threshold: Percent = 12,
    loss_threshold: Percent = 10,
    memory_threshold: Percent = 10,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Pass even if NEW lacks cases of OLD.")
    ] = False,
    form: Annotated[
        str, Option("--format", help="terminal, or md for a pull request or a job summary.")
    ] = "terminal",
    storage: Storage = STORAGE,
) -> None:
    """Call each case faster, slower, the same or inconclusive, and fail on a regression."""
    from epochbench.plan.parsers import one_of
    from epochbench.report import verdicts
    from epochbench.report.analysis import comparison
    from epochbench.results.storage import saved

    is_markdown = one_of(["terminal", "md", "markdown"])(form) != "terminal"
    before, after = (saved.read(saved.find(text, storage)) for text in (old, new))
    if before.path.samefile(after.path):
        raise InputError(
            f"OLD and NEW are both {after.path}. Name runs by number if their names are equal."
        )
    if not (before.records or after.records):
        raise InputError(
            "these runs have no training case. To compare devices and links with a run, use "
            f"`epochbench pin {shlex.quote(old)}` and check them again."
        )
    thresholds = comparison.Thresholds(
        time=threshold / 100, loss=loss_threshold / 100, memory=memory_threshold / 100
    )
    judgements = comparison.compare(before, after, thresholds)
    changes = comparison.changes(before, after)
    failures = list(verdicts.failures(judgements, after, allow_missing=allow_missing))
    is_empty = not any(
        case.interval or case.failure not in (None, "missing") for case in judgements
    )
    if is_markdown:
        failed = ["Nothing could be compared."] if is_empty else failures
        print(verdicts.markdown(judgements, changes, (before, after), thresholds.time, failed))
    else:
        print("\n".join(verdicts.lines(judgements, changes)))
        if not is_empty:
            print("\n".join(failures) or verdicts.passed(judgements))
    if is_empty:
        raise InputError("nothing could be compared, for the reasons above.")
    if failures:
        raise typer.Exit(1)


def pin(
    run: Annotated[str, Argument(help=RUN)],
    expectations: Annotated[Path, Option(help="The file to write to.")] = _EXPECTATIONS,
    margin: Percent = 20,
    allow_disturbed: Annotated[
        bool, Option("--allow-disturbed", help="Also pin cases that other load slowed.")
    ] = False,
    storage: Storage = STORAGE,
) -> None:
    """Make a run's times, losses and speedups what later runs on its hardware must reach."""
    from epochbench.report.analysis import pinning
    from epochbench.results.storage import saved

    if not expectations.parent.is_dir():
        raise InputError(f"there is no folder {expectations.parent}. Set --expectations.")
    found = saved.read(saved.find(run, storage))
    pinned, left_out = pinning.select(found, allow_disturbed=allow_disturbed)
    for name, reason in left_out.items():
        warn(f"{name} was not pinned, as {reason}")
    count = pinning.pin(pinned, expectations, margin / 100)
    entries = "entry" if count == 1 else "entries"
    print(f"Pinned {count} {entries} in {expectations}, with a margin of {margin:g}%.")
    if not left_out:
        print("In CI, repeat that run's command with --require-expectations.")
    for name in pinning.disturbed(pinned):
        warn(f"WARNING: other load slowed {name}, so its pin is loose.")
