"""What `--strategy auto` chose, what that gained, and why the others lost."""

from collections.abc import Iterator

from epochbench import text
from epochbench.plan.choice import Choice
from epochbench.report.analysis.scaling import Cell
from epochbench.report.blocks import Block, Points, Table
from epochbench.results.search import Search, Trial

_FAILURES = {"oom": "out of memory", "timeout": "timed out"}
_LONGEST_REASON = 100  # characters. The saved run has all of it


def blocks(cell: Cell) -> Iterator[Block]:
    search = cell.record.search
    if not (search and search.trials):
        return
    yield Points([text.plain(f"{cell.name} {point}") for point in _points(search)])
    speeds = _speeds(search)
    last_trials = {trial.settings: trial for trial in search.trials}
    rows = []
    for choice in sorted(last_trials, key=lambda choice: -speeds.get(choice, 0)):
        peaks = [t.peak_memory_bytes or 0 for t in search.trials if t.settings == choice]
        speed = text.figure(speeds[choice]) if choice in speeds else "-"
        memory = text.size(max(peaks)) if any(peaks) else "-"
        rows.append([choice.name, speed, memory, _fate(last_trials[choice], search, speeds)])
    caption = f"The trials of {cell.name}. They are short, and only the winner's speed is checked."
    yield Table([f"trials of {cell.name}", "samples/s", "peak memory", ""], rows, 1, caption)


def _speeds(search: Search) -> dict[Choice, float]:
    """In the order of the trials. A long trial replaces a short one."""
    return {t.settings: t.samples_per_second for t in search.trials if t.samples_per_second}


def _points(search: Search) -> Iterator[str]:
    winner = search.winner
    if winner:
        yield f"chose {winner.name}{_gain(search, winner)}."
    for trial in search.trials:
        if trial.length == "full" and trial.settings != winner:
            successor = " The next best took its place." if winner else ""
            yield f"rejected {trial.settings.name}: {_failure(trial)}.{successor}"
    if winner and any(trial.has_batch_norm for trial in search.trials):
        yield "kept the micro-batch, as batch norm takes its statistics from that."
    tried = len({trial.settings for trial in search.trials})
    effort = f"tried {tried} of {text.count(search.candidates, 'setting')}"
    effort += f" in {text.duration(search.seconds)}."
    if search.too_large:
        effort += f" By their forecast, {search.too_large} were far from fitting."
    yield effort


def _gain(search: Search, winner: Choice) -> str:
    """Plain ddp is tried first, unless it is far from fitting."""
    speeds = _speeds(search)
    reference = next(iter(speeds), winner)
    is_plain = reference == search.plain
    if reference == winner or winner not in speeds:
        return ": no trial beat plain ddp" if is_plain else ", the first that fitted"
    against = "plain ddp" if is_plain else f"the first that fitted ({reference.name})"
    return f": in the trials, {speeds[winner] / speeds[reference]:.2f} times the speed of {against}"


def _fate(last_trial: Trial, search: Search, speeds: dict[Choice, float]) -> str:
    choice, winner = last_trial.settings, search.winner
    if choice == winner:
        return "won"
    if last_trial.status != "ok":
        return _failure(last_trial)
    if winner not in speeds or choice not in speeds:
        return ""
    loss = 1 - speeds[choice] / speeds[winner]
    if loss >= 0:
        return f"{loss:.0%} slower" if loss >= 0.005 else "tied"
    return search.passed_over.get(choice.name, "tied, with less headroom")


def _failure(trial: Trial) -> str:
    status = _FAILURES.get(trial.status, trial.status)
    reason = text.plain(trial.reason or "").removesuffix(".")
    if trial.status == "oom" or not reason:
        return status
    if len(reason) > _LONGEST_REASON:
        reason = f"{reason[:_LONGEST_REASON]}..."
    return f"{status} ({reason})"
