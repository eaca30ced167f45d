"""A script's optimizer settings must follow those at 1x1, step by step."""

import math
from bisect import bisect

from epochbench.plan.case import CHECKED_STEPS
from epochbench.results.findings import Cause, Finding, Findings
from epochbench.results.script import Observation, Setting

_ROUNDING = 1e-3


def judge(run: Observation, baseline: Observation, ranks: int) -> Findings:
    usual = {(s.optimizer, s.group, s.name): s for s in baseline.settings}
    pairs = [(s, usual.get((s.optimizer, s.group, s.name))) for s in run.settings]
    findings = Findings(checks=["schedule"])
    for own, expected in pairs:
        if expected is None:
            continue
        if run.batch_mode == "global":
            findings.add(_at_same_batch(own, expected, run, baseline, ranks))
        elif own.name == "lr":
            findings.add(_at_other_batch(own, expected, run.global_batch / baseline.global_batch))
            findings.remarks += _runs_out(own, expected) if not findings.remarks else ()
    return findings


def _at_same_batch(
    own: Setting, expected: Setting, run: Observation, baseline: Observation, ranks: int
) -> Finding | None:
    updates = 1 if run.follows_its_loss else max(len(own.values), len(expected.values))
    # Padding or a dropped batch can make an epoch a step longer, and a schedule with it.
    own_epoch, usual_epoch = _steps_per_epoch(run), _steps_per_epoch(baseline)
    stretch = 0 if own_epoch == usual_epoch else 1 / min(own_epoch[0], usual_epoch[0])
    # A schedule may go on through the updates that a loss scaler skips, which differ by chance.
    skipped = _skips_apart(run.overflows, baseline.overflows)
    if skipped and len(expected.values) > 1:
        # Near either end, the update to compare with is one that 1x1 skipped or never made.
        compared = range(skipped, updates - skipped)
    else:
        compared = range(updates)
    for update in compared:
        shift = math.ceil(stretch * (update + 1)) + skipped
        near = [expected.at(n) for n in range(max(0, update - shift), update + shift + 1)]
        margin = (_ROUNDING + stretch) * max(map(abs, near))
        if not min(near) - margin <= own.at(update) <= max(near) + margin:
            return Finding.wrong(
                "other settings",
                "at step {step}, its {name} is {value:.3g}, and {expected:.3g} at 1x1, with the "
                "same global batch.",
                step=update + 1,
                name="learning rate" if own.name == "lr" else f"optimizer's {own.name}",
                value=own.at(update),
                expected=expected.at(update),
            ).because(_cause(own, expected, ranks, update))
    return None


def _skips_apart(own: tuple[int, ...], usual: tuple[int, ...]) -> int:
    """The most by which one run was ahead of the other in skipped updates."""
    gaps = (bisect(own, step) - bisect(usual, step) for step in (*own, *usual))
    return max(map(abs, gaps), default=0)


def _steps_per_epoch(observation: Observation) -> tuple[int, int]:
    """With a last batch that is not full dropped, and with it kept."""
    read = observation.coverage[0].read if observation.coverage else 0
    steps = read / observation.global_batch
    return max(1, math.floor(steps)), math.ceil(steps)


def _cause(own: Setting, expected: Setting, ranks: int, first_off: int) -> Cause | None:
    updates = range(max(CHECKED_STEPS, first_off + 1, len(expected.values) // ranks))
    if all(math.isclose(own.at(n), ranks * expected.at(n), rel_tol=_ROUNDING) for n in updates):
        template = "it is multiplied by the ranks, which is right only if the global batch grows"
        return Cause.of("scaled by the ranks", template)
    if all(math.isclose(own.at(n), expected.at(ranks * n), rel_tol=_ROUNDING) for n in updates):
        return Cause.of("runs faster", "the schedule runs {ranks} times as fast", ranks=ranks)
    return None


def _at_other_batch(own: Setting, expected: Setting, batch_ratio: float) -> Finding | None:
    """A rate may grow as much as the batch. Its schedule may go by steps or by samples."""
    if any(s.at(0) != s.at(1) or not s.at(0) for s in (own, expected)):
        return None  # a warm-up, of any length
    ratio = own.at(0) / expected.at(0)
    least, most = sorted([1, batch_ratio])
    if least * 0.9 <= ratio <= most * 1.1 or max(own.values) > own.at(0):
        return None
    return Finding.not_verified(
        "other settings",
        "its learning rate is {ratio:.3g} times that at 1x1, and its global batch {batch:.3g} "
        "times, which no rule of scaling explains",
        ratio=ratio,
        batch=batch_ratio,
    )


def _runs_out(own: Setting, expected: Setting) -> list[str]:
    last, peak = len(own.values) - 1, max(expected.values)
    if not last or abs(own.values[-1]) > 1e-9 * max(own.values) or not expected.at(last):
        return []
    return [
        f"its learning rate is 0 from step {last + 1} on, where 1x1 has "
        f"{expected.at(last) / peak:.0%} of its highest left. Make the schedule as long as the run"
    ]
