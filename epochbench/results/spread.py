"""How sure a mean time is, or a ratio of two. Intervals are on logarithms, as noise multiplies."""

import math
from collections.abc import Sequence
from statistics import fmean

CONFIDENCE = 0.95


def ratio_interval(
    numerator: Sequence[float], denominator: Sequence[float], times: float = 1
) -> tuple[float, float] | None:
    """Welch's interval around the ratio of the means, multiplied by `times`."""
    if (margin := _margin(numerator, denominator)) is None:
        return None
    ratio = times * fmean(numerator) / fmean(denominator)
    return ratio / margin, ratio * margin


def mean_interval(times: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval, as factors on the mean."""
    margin = _margin(times)
    return None if margin is None else (1 / margin, margin)


def _margin(*samples: Sequence[float]) -> float | None:
    if min(map(len, samples)) < 2:
        return None
    from scipy.special import stdtrit  # a slow import, which most runs never need

    squares = [_variance([math.log(time) for time in times]) / len(times) for times in samples]
    if sum(squares) < 1e-24:
        return 1.0
    freedom = sum(squares) ** 2 / sum(
        s**2 / (len(t) - 1) for s, t in zip(squares, samples, strict=True)
    )
    return math.exp(float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(sum(squares)))


def _variance(values: Sequence[float]) -> float:
    """statistics.variance works in exact fractions, which is too slow for a large report."""
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)
