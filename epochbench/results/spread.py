"""How sure a ratio of two times is, given repeats of each."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

CONFIDENCE = 0.95


def ratio_interval(
    numerator: Sequence[float], denominator: Sequence[float]
) -> tuple[float, float] | None:
    """Welch's interval around the ratio of the means. It is on logarithms, as noise multiplies."""
    if min(len(numerator), len(denominator)) < 2:
        return None
    from scipy.special import stdtrit  # a slow import, which most runs never need

    samples = numerator, denominator
    squares = [variance([math.log(time) for time in times]) / len(times) for times in samples]
    ratio = fmean(numerator) / fmean(denominator)
    if sum(squares) < 1e-24:
        return ratio, ratio
    freedom = sum(squares) ** 2 / sum(
        s**2 / (len(t) - 1) for s, t in zip(squares, samples, strict=True)
    )
    margin = math.exp(float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(sum(squares)))
    return ratio / margin, ratio * margin
