"""`--batch max`: finds the largest batch that a case survives, and trains at it."""

import re
from collections.abc import Callable

from epochbench.errors import CaseFailure
from epochbench.plan.case import Case
from epochbench.results.result import Result

# The search ends within 1/64 of the limit, as a process's peak memory varies by that much.
_RESOLUTION = 64
_RETRIES = 3  # of the timed run, each at a smaller batch
# What torch says when no convolution's workspace fits, and also when cuDNN is broken.
_NO_WORKSPACE = re.compile("unable to find (an engine|a valid cuDNN algorithm)", re.IGNORECASE)


def train(
    case: Case,
    samples: int,
    *,
    near: int | None,
    attempt: Callable[[Case], None],
    timed: Callable[[Case], Result],
) -> Result:
    """`near` is a batch that is likely to be close to the largest, such as another strategy's."""
    size = _largest_micro_batch(case, samples, near, attempt)
    retries_left = _RETRIES
    while True:
        try:
            return timed(case.with_batch(size * case.grad_accum))
        except CaseFailure as failure:  # a long run can fragment memory more than a search
            size -= max(1, 2 * size // _RESOLUTION)
            if not _lacked_memory(failure) or size < case.recipe.min_batch_size or not retries_left:
                raise
            retries_left -= 1


def _largest_micro_batch(
    case: Case, samples: int, near: int | None, attempt: Callable[[Case], None]
) -> int:
    smallest = case.recipe.min_batch_size
    memory_failures: list[CaseFailure] = []

    def fits(size: int) -> bool:
        if size < smallest:
            return True  # so that the search goes back up
        batch = size * case.grad_accum
        try:
            attempt(case.with_batch(batch))
        except CaseFailure as failure:
            reason = f"at a batch of {batch}, {failure.reason}"
            if _lacked_memory(failure):
                memory_failures.append(CaseFailure(failure.status, f"even {reason}"))
            elif not (memory_failures and size == 1):  # batch norm refuses a single sample
                raise CaseFailure(failure.status, reason) from None
            return False
        return True

    start = max(smallest, (near or case.recipe.batch_size) // case.grad_accum)
    most = samples // case.batch_parts
    micro_batch = largest(fits, start=start, most=most, is_near=bool(near)) or 0
    if micro_batch < smallest:
        raise memory_failures[-1]
    return micro_batch


def _lacked_memory(failure: CaseFailure) -> bool:
    return failure.status == "oom" or bool(_NO_WORKSPACE.search(failure.reason))


def largest(
    fits: Callable[[int], bool], *, start: int, most: int, is_near: bool = False
) -> int | None:
    """The largest size up to `most` that fits. None if not even 1 does.

    It doubles or halves the size from `start` until it has passed the limit, and then bisects.
    If the limit `is_near`, the first few moves are shorter.
    """
    fitting = 0  # the largest size that is known to fit
    failing = most + 1  # the smallest size that is known not to
    size = min(start, most)
    growth = 1 / _RESOLUTION if is_near else 1  # a move multiplies or divides by 1 + growth
    while True:
        if fits(size):
            fitting = size
        else:
            failing = size
        has_failed = failing <= most
        is_close = failing - fitting <= max(1, fitting // _RESOLUTION)
        if (has_failed and is_close) or fitting == most:
            return fitting or None
        if not has_failed:
            size = min(fitting + max(1, int(fitting * growth)), most)
        elif not fitting:
            size = failing - max(1, int(failing * growth / (1 + growth)))
        else:
            size = (fitting + failing) // 2
        growth = min(1, 4 * growth)
