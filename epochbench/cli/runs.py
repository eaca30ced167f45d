"""The commands that work on saved runs. None of them needs torch."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from epochbench.errors import InputError

Storage = Annotated[Path, Option(help="pytest-benchmark's storage folder.")]
Percent = Annotated[float, Option(min=0, max=1000, metavar="PERCENT")]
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
    storage: Storage = STORAGE,
) -> None:
    """Call each case faster, slower, the same or inconclusive, and fail on a regression."""
    from epochbench.report import verdicts
    from epochbench.report.analysis import comparison
    from epochbench.results.storage import saved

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
    print("\n".join(verdicts.lines(judgements, comparison.changes(before, after))))
    if regressions := sum(judgement.is_regression for judgement in judgements):
        print(f"{regressions} of {len(judgements)} cases regressed.")
        raise typer.Exit(1)
    if not any(judgement.interval for judgement in judgements):
        raise InputError("nothing could be compared, for the reasons above.")
    if unsure := sum(judgement.verdict == "inconclusive" for judgement in judgements):
        print(f"No regression was shown, and {unsure} of {len(judgements)} cases are inconclusive.")
    else:
        print("No regression.")


def pin(
    run: Annotated[str, Argument(help=RUN)],
    expectations: Annotated[Path, Option(help="The file to write to.")] = _EXPECTATIONS,
    margin: Percent = 20,
    storage: Storage = STORAGE,
) -> None:
    """Make a run's times, losses and speedups what later runs on its hardware must reach."""
    from epochbench.report.analysis import pinning
    from epochbench.results.storage import saved

    if not expectations.parent.is_dir():
        raise InputError(f"there is no folder {expectations.parent}. Set --expectations.")
    found = saved.read(saved.find(run, storage))
    count = pinning.pin(found, expectations, margin / 100)
    entries = "entry" if count == 1 else "entries"
    print(f"Pinned {count} {entries} in {expectations}, with a margin of {margin:g}%.")
    print("In CI, repeat that run's command with --require-expectations.")
    for record in found.records:
        if record.verification == "not verified":
            warn(f"{record.id} was not pinned, as it is {record.caveat}")
        elif record.disturbed:
            warn(f"WARNING: other load slowed {record.id}, so its pin is loose. Pin a quiet run.")
