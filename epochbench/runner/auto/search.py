"""Which candidate to try next, as a pure function of the candidates and the outcomes so far.

Each candidate comes with estimates of its speed and memory. Trials show how far those are off, and
a Gaussian process carries each error over to similar candidates. The next trial is the one with
the largest expected improvement, times its chance to fit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, geometric_mean
from typing import Literal, NamedTuple

FAR_FROM_FITTING = 1.5  # times the capacity
TIE = 0.02  # of the best speed
_NOTABLE_HEADROOM = 0.05  # of the capacity
_CLOSE = 0.1  # rivals within this share of the best speed get a long trial
_MOST_RIVALS = 3
_PLAINLY_SLOWER = 0.5  # the plain candidate is a rival too, unless it is below this share
_WORTHWHILE_GAIN = 0.003  # the search ends when no trial is expected to gain this share
_FAILED_SPEED = 0.5  # a crash counts as this share of the slowest trial, to steer away from it
_OUT_OF_MEMORY_SHARE = 1.3  # and running out of memory as at least this many times the capacity

# Standard deviations, in natural logarithms.
_SPEED_ERROR = 0.3
_MEMORY_ERROR = 0.25
_TRIAL_NOISE = 0.03
_NORMAL = NormalDist()


class Trait(NamedTuple):
    """A name such as an engine's, or a size. Sizes are compared by their ratio."""

    value: str | float
    weight: float = 0.3  # from 0 to 1: how little a trial says about a candidate that differs in it


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    traits: Mapping[str, Trait]  # all candidates have the same keys
    speed: float  # estimated, in any unit
    memory_share: float | None = None  # the forecast peak, over the capacity
    is_plain: bool = False  # what the gain is measured against, so it is tried first


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "oom", "failed"]
    speed: float = 0
    memory_share: float | None = None
    is_long: bool = False


class Request(NamedTuple):
    name: str
    is_long: bool = False


def next_trial(
    candidates: Sequence[Candidate], outcomes: Sequence[Outcome], budget: int
) -> Request | None:
    """None when the search is over. It makes at most `budget` trials."""
    trials_left = budget - len(outcomes)
    if trials_left <= 0:
        return None
    repeated = {outcome.name for outcome in outcomes if outcome.is_long}
    rivals = [name for name in _close_rivals(candidates, outcomes) if name not in repeated]
    is_settling = bool(repeated & speeds(outcomes).keys())
    if not is_settling and trials_left > len(rivals):
        promising = _most_promising(candidates, outcomes)
        if promising:
            return Request(promising.name)
    return Request(rivals[0], is_long=True) if rivals else None


def speeds(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Of each candidate that never failed, fastest first. A long trial replaces a short one."""
    failed = {outcome.name for outcome in outcomes if outcome.status != "ok"}
    short_first = sorted(outcomes, key=lambda outcome: outcome.is_long)
    latest = {outcome.name: outcome.speed for outcome in short_first if outcome.name not in failed}
    return dict(sorted(latest.items(), key=lambda entry: -entry[1]))


def winner(outcomes: Sequence[Outcome]) -> str | None:
    """The fastest, unless one that ties with it leaves notably more memory free."""
    measured = speeds(outcomes)
    if not measured:
        return None
    fastest = next(iter(measured))
    memory = {outcome.name: outcome.memory_share or 0 for outcome in outcomes}
    tied = [name for name, speed in measured.items() if speed >= (1 - TIE) * measured[fastest]]
    roomiest = min(tied, key=memory.__getitem__)
    return roomiest if memory[roomiest] + _NOTABLE_HEADROOM < memory[fastest] else fastest


def may_fit(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A forecast can be wrong, so the smallest candidate always stays."""
    smallest = min((candidate.memory_share or 0 for candidate in candidates), default=0)
    most = max(FAR_FROM_FITTING, smallest)
    return [candidate for candidate in candidates if (candidate.memory_share or 0) <= most]


def _close_rivals(candidates: Sequence[Candidate], outcomes: Sequence[Outcome]) -> list[str]:
    measured = speeds(outcomes)
    best = max(measured.values(), default=0)
    close = [name for name, speed in measured.items() if speed >= (1 - _CLOSE) * best]
    # So that a gain is not claimed from one lucky trial, or from the machine's drift since.
    plain = [one.name for one in candidates if one.is_plain and one.name in measured]
    plain = [name for name in plain if measured[name] >= _PLAINLY_SLOWER * best]
    rivals = list(dict.fromkeys([*close[:_MOST_RIVALS], *plain]))
    return rivals if len(rivals) > 1 else []


def _most_promising(
    candidates: Sequence[Candidate], outcomes: Sequence[Outcome]
) -> Candidate | None:
    tried = {outcome.name for outcome in outcomes}
    untried = [candidate for candidate in may_fit(candidates) if candidate.name not in tried]
    if not untried:
        return None
    for candidate in untried:
        if candidate.is_plain:
            return candidate
    by_name = {candidate.name: candidate for candidate in candidates}
    history = [(by_name[outcome.name], outcome) for outcome in outcomes]
    chances = _chances_to_fit(untried, history)
    best_speed = max(speeds(outcomes).values(), default=0)
    if best_speed:
        gains = _expected_gains(untried, history, best_speed)
    else:
        gains = _expected_speeds_before_a_success(untried, history)
    scores = [chance * gain for chance, gain in zip(chances, gains, strict=True)]
    if best_speed and max(scores) < _WORTHWHILE_GAIN:
        return None
    return untried[scores.index(max(scores))]


_History = Sequence[tuple[Candidate, Outcome]]


def _expected_speeds_before_a_success(
    untried: Sequence[Candidate], history: _History
) -> list[float]:
    crashed = [candidate for candidate, outcome in history if outcome.status == "failed"]
    return [
        candidate.speed * math.prod(1 - _similarity(candidate, other) for other in crashed)
        for candidate in untried
    ]


def _expected_gains(untried: Sequence[Candidate], history: _History, best: float) -> list[float]:
    """E[max(0, ln(speed / best))]"""
    ratios = [(one, outcome.speed / one.speed) for one, outcome in history if outcome.speed]
    worst = min(ratio for _, ratio in ratios)
    scale = geometric_mean(ratio for _, ratio in ratios)  # the estimates' unit
    ratios += [(one, _FAILED_SPEED * worst) for one, out in history if out.status == "failed"]
    errors = [(candidate, math.log(ratio / scale)) for candidate, ratio in ratios]
    gains = []
    for candidate, error in zip(untried, _predict(untried, errors, _SPEED_ERROR), strict=True):
        lead = math.log(candidate.speed * scale / best) + error.mean
        z = lead / error.stdev
        gains.append(lead * _NORMAL.cdf(z) + error.stdev * _NORMAL.pdf(z))
    return gains


def _chances_to_fit(untried: Sequence[Candidate], history: _History) -> list[float]:
    errors = []
    for candidate, outcome in history:
        forecast = candidate.memory_share
        if forecast and outcome.status == "oom":
            errors.append((candidate, math.log(max(1, _OUT_OF_MEMORY_SHARE / forecast))))
        elif forecast and outcome.memory_share:
            errors.append((candidate, math.log(outcome.memory_share / forecast)))
    bias = fmean(error for _, error in errors) if errors else 0
    rest = [(candidate, error - bias) for candidate, error in errors]
    return [
        error.cdf(-math.log(candidate.memory_share) - bias) if candidate.memory_share else 1
        for candidate, error in zip(untried, _predict(untried, rest, _MEMORY_ERROR), strict=True)
    ]


def _predict(
    untried: Sequence[Candidate], errors: Sequence[tuple[Candidate, float]], spread: float
) -> list[NormalDist]:
    """The error of each one's estimate, by Gaussian-process regression on the known `errors`."""
    import numpy as np  # here, or every run would wait for it before starting its agents

    if not errors:
        return [NormalDist(0, spread)] * len(untried)
    known = [candidate for candidate, _ in errors]
    among_known = np.array([[_similarity(first, second) for second in known] for first in known])
    among_known += np.eye(len(known)) * (_TRIAL_NOISE / spread) ** 2
    to_untried = np.array([[_similarity(first, second) for second in untried] for first in known])
    weights = np.linalg.solve(among_known, to_untried)
    values = np.array([error for _, error in errors])
    means = values @ weights
    # Estimates that have proved far off are trusted less.
    surprise = values @ np.linalg.solve(among_known, values)
    spread = max(spread, math.sqrt(surprise / len(known)))
    deviations = spread * np.sqrt(1 - (weights * to_untried).sum(axis=0))
    return list(map(NormalDist, means, deviations))


def _similarity(first: Candidate, second: Candidate) -> float:
    """1 for equal candidates. Each trait in which they differ lowers it."""
    similarity = 1.0
    for name, (value, weight) in first.traits.items():
        other = second.traits[name].value
        if isinstance(value, str) or isinstance(other, str):
            likeness = float(value == other)
        else:
            likeness = min(value, other) / max(value, other)
        similarity *= 1 - weight * (1 - likeness)
    return similarity
