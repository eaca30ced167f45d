"""How sure a mean time is, or a ratio of two. Intervals are on logarithms, as noise multiplies."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

CONFIDENCE = 0.95
POWER = 0.8
MOST_REPEATS = 1000


class Spread(NamedTuple):
    """What an interval needs of some times. A large report works it out once for each case."""

    mean: float
    log_error_squared: float  # the variance of the logarithms' mean
    freedom: int

    @classmethod
    def of(cls, times: Sequence[float], without_slowest: int = 0) -> "Spread":
        """Yuen's: a time that is left out counts towards the variance as the slowest kept does."""
        kept = sorted(times)[: len(times) - without_slowest]
        # Not statistics.variance, whose exact fractions are too slow.
        logs, freedom = [math.log(t) for t in kept + kept[-1:] * without_slowest], len(kept) - 1
        centre = fmean(logs)
        variance = sum((log - centre) ** 2 for log in logs) / max(1, freedom)
        return cls(fmean(kept), variance / len(kept), freedom)


def ratio_interval(
    numerator: Spread, denominator: Spread, times: float = 1
) -> tuple[float, float] | None:
    """Welch's interval around the ratio of the means, multiplied by `times`."""
    if (margin := _margin(numerator, denominator)) is None:
        return None
    ratio = times * numerator.mean / denominator.mean
    return ratio / margin, ratio * margin


def repeats_to_show(ratio: float, one: Sequence[float], other: Sequence[float]) -> int | None:
    """How many times of each kind would, with a chance of POWER, give an interval without 1.

    The least n with (t_confidence + t_power) * sqrt((variance_one + variance_other) / n) below
    |log(ratio)|. A lone time is taken to be as noisy as the others. None if n is over MOST_REPEATS.
    """
    from scipy.special import stdtrit

    known = [times for times in (one, other) if len(times) > 1]
    variance = 2 * fmean(Spread.of(times).log_error_squared * len(times) for times in known)
    for repeats in range(2, MOST_REPEATS + 1):
        freedom = repeats - 1  # Welch's least, as one kind may have all the noise
        quantiles = stdtrit(freedom, (1 + CONFIDENCE) / 2) + stdtrit(freedom, POWER)
        if quantiles * math.sqrt(variance / repeats) < abs(math.log(ratio)):
            return repeats
    return None


def mean_interval(times: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval, as factors on the mean."""
    margin = _margin(Spread.of(times))
    return None if margin is None else (1 / margin, margin)


def prediction_interval(times: Sequence[float], unseen: float) -> tuple[float, float] | None:
    """For one more such time, as factors on the mean. `unseen` is a logarithm that widens it."""
    if not (of_mean := mean_interval(times)):
        return None
    margin = math.exp(math.hypot(math.log(of_mean[1]) * math.sqrt(len(times) + 1), unseen))
    return 1 / margin, margin


def _margin(*spreads: Spread) -> float | None:
    if not all(spread.freedom for spread in spreads):
        return None
    from scipy.special import stdtrit  # a slow import, which most runs never need

    if (total := sum(spread.log_error_squared for spread in spreads)) < 1e-24:
        return 1.0
    freedom = total**2 / sum(spread.log_error_squared**2 / spread.freedom for spread in spreads)
    return math.exp(float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total))
