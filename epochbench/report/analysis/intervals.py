"""How often to save a checkpoint, and what saves and failures then cost.

From Daly, "A higher order estimate of the optimum checkpoint interval for restart dumps" (2006).
Its first term is Young's (1974). Failures come at random, at a steady rate.
"""

import math

DEFAULT_FAILURE_HOURS = 24.0


def best_interval(save_seconds: float, failure_seconds: float) -> float:
    """The seconds of training between two saves.

    interval = sqrt(2 save M) (1 + r/3 + r²/9) - save, with r = sqrt(save / 2M)
    """
    ratio = math.sqrt(save_seconds / (2 * failure_seconds))
    if ratio >= 1:
        return failure_seconds
    young = math.sqrt(2 * save_seconds * failure_seconds)
    return young * (1 + ratio / 3 + ratio**2 / 9) - save_seconds


def share_lost(
    interval_seconds: float, save_seconds: float, load_seconds: float, failure_seconds: float
) -> float:
    """Of the wall time, to saves, loads and steps that are taken again.

    An interval takes M exp(load / M) (exp((interval + save) / M) - 1) of wall time.
    """
    exposure = (interval_seconds + save_seconds) / failure_seconds
    # With negative exponents, which cannot overflow.
    survives = math.exp(-load_seconds / failure_seconds - exposure)
    return 1 - interval_seconds * survives / (failure_seconds * -math.expm1(-exposure))
