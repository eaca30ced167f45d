"""Compares a resumed run with the run that never stopped, and names what it lost.

If the state came back and the updates still differ, a second resume measures the kernels' noise. A
difference within four times that noise, and below 0.1, is verified with a remark.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from epochbench.results.checkpoints.trace import Sketch, Sketches, Trace, Update
from epochbench.results.findings import Finding

Part = Literal[
    "weights",
    "buffers",
    "the optimizer's state",
    "the schedule",
    "the loss scaler",
    "the random state",
    "the place in the data",
]
Traces = Sequence[Trace]  # by rank

# Stored values come back exactly. An optimizer's state may be rounded, if the updates bear that.
_EXACT = 1e-6
_ROUNDED = 1e-2
# Of an update's norm. A fresh process may add gradients up in another order.
_TOLERANCE_IN_FP32, _TOLERANCE_IN_16_BITS = 1e-3, 2e-2
# A resume may be this many times as far from the first run as from another resume, up to a limit.
_NOISE_FACTOR, _LARGEST_NOISE = 4, 0.1


@dataclass(frozen=True)
class Loss:
    part: Part
    evidence: str
    is_certain: bool = True  # else it may be harmless, and counts only if the updates differ


@dataclass(frozen=True)
class Comparison:
    difference: float  # the largest of any update, as a share of its norm
    tolerance: float
    losses: Sequence[Loss]  # those that count, at most one for each part
    suspects: Sequence[Loss]  # they count if the updates differ for no other reason
    obstacle: Finding | None  # why equal updates would show nothing

    @property
    def updates_match(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def is_unexplained(self) -> bool:
        return not (self.updates_match or self.losses or self.obstacle)

    def lost(self, noise: float = 0) -> Sequence[Loss]:
        is_beyond_noise = self.is_unexplained and self.difference > _NOISE_FACTOR * noise
        return self.suspects if is_beyond_noise else self.losses

    def finding(self, noise: float = 0) -> Finding | None:
        """`noise` is the difference between two resumes from the same checkpoint."""
        if self.obstacle:
            return self.obstacle
        if self.lost(noise):
            return self._finding_of(self.lost(noise))
        if self.updates_match or self.difference <= min(_NOISE_FACTOR * noise, _LARGEST_NOISE):
            return None
        if self.difference <= _NOISE_FACTOR * noise:
            return Finding.not_verified(
                "steps not repeatable",
                "two resumes from one checkpoint differ by {noise:.2g} of an update, so updates "
                "cannot be compared. Seed every random generator, and use deterministic kernels",
                noise=noise,
            )
        return Finding.wrong(
            "lost other state",
            "after the resume, the updates are off by {difference:.2g} of their norm. The steps "
            "depend on something that the checkpoint lacks, such as a counter, a generator of its "
            "own, or a buffer that differs between ranks.",
            difference=self.difference,
        )

    def _finding_of(self, losses: Sequence[Loss]) -> Finding:
        *first, last = (f"{loss.part} ({loss.evidence})" for loss in losses)
        template = "the resume lost {parts}."
        if not self.updates_match and math.isfinite(self.difference):
            template += " Its updates are off by {difference:.2g} of their norm."
        return Finding.wrong(
            f"lost {losses[0].part}",
            template,
            parts=f"{', '.join(first)} and {last}" if first else last,
            difference=self.difference,
        )


def compare(original: Traces, resumed: Traces, more: Sequence[Loss] = ()) -> Comparison:
    """`more` has the losses that only one kind of case can find."""
    is_coarse = original[0].epsilon > _EXACT
    tolerance = _TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE_IN_FP32
    difference = update_difference(original, resumed)
    losses, suspects = [], []
    for loss in (*_losses(original, resumed), *more):
        # Other draws need no test against noise: they change any update that uses them.
        has_other_draws = loss.part == "the random state" and difference > tolerance
        if loss.is_certain or has_other_draws:
            losses.append(loss)
        elif loss.part != "the random state":
            suspects.append(loss)
    firsts = _first_of_each_part(losses), _first_of_each_part(suspects)
    return Comparison(difference, tolerance, *firsts, _obstacle(original))


def _first_of_each_part(losses: Sequence[Loss]) -> list[Loss]:
    by_part = {loss.part: loss for loss in reversed(losses)}
    return [by_part[part] for part in get_args(Part) if part in by_part]


def update_difference(original: Traces, resumed: Traces) -> float:
    largest = 0.0
    for expected, found in zip(original, resumed, strict=True):
        for pair in zip(expected.updates, found.updates, strict=True):
            expected_move, found_move = map(_move, pair)
            if len(expected_move) != len(found_move):
                return math.inf
            largest = max(largest, _share(expected_move, found_move, math.hypot(*expected_move)))
    return largest


def lost_on_other_devices(original: Traces, resumed: Traces) -> Part | None:
    """The samples and random draws of a rank differ there, so only the state is compared."""
    first = original[0].updates[0]
    for trace in resumed:
        if differing(first.weights_before, trace.updates[0].weights_before):
            return "weights"
        if not _are_close(first.rates, trace.updates[0].rates):
            return "the schedule"
    expected, found = _mean_squares(original), _mean_squares(resumed)
    for name, value in expected.items():
        if not math.isclose(value, found.get(name, 0), rel_tol=_ROUNDED):
            return "the optimizer's state"
    return None


def differing(expected: Sketches, found: Sketches, tolerance: float = _EXACT) -> list[str]:
    """The names of the tensors that are missing or have other values."""
    return [name for name in expected if _gap(expected[name], found.get(name)) > tolerance]


def _losses(original: Traces, resumed: Traces) -> Iterator[Loss]:
    ranks = range(len(original))
    by_rank = [list(_losses_of_rank(original[rank], resumed[rank], original)) for rank in ranks]
    on_first_rank = {loss.part for loss in by_rank[0]}
    yield from by_rank[0]
    for rank in ranks[1:]:
        for loss in by_rank[rank]:
            where = "" if loss.part in on_first_rank else f"on rank {rank}, "
            yield Loss(loss.part, where + loss.evidence, loss.is_certain)


def _losses_of_rank(original: Trace, resumed: Trace, peers: Traces) -> Iterator[Loss]:
    updated: set[str] = set()
    for number, expected in enumerate(original.updates, start=1):
        found = resumed.updates[number - 1]
        untouched = {n: w for n, w in expected.weights_before.items() if n not in updated}
        updated.update(untouched)
        names = differing(untouched, found.weights_before)
        if names:
            yield Loss("weights", _described(names))
        yield from _losses_of_optimizer(expected, found)
        if not _are_close(expected.rates, found.rates):
            yield Loss("the schedule", _rates_described(number, expected, found))
        if expected.inputs != found.inputs:
            yield Loss("the place in the data", f"update {number} has other samples")
    yield from _losses_of_buffers(original, resumed, peers)
    for name, value in original.loss_scaler.items():
        found_value = resumed.loss_scaler.get(name, math.nan)
        if found_value != value:
            yield Loss("the loss scaler", f"its {name} is {found_value:g} in place of {value:g}")
    for name in sorted(original.drawn_from):
        if resumed.random_state.get(name) != original.random_state[name]:
            yield Loss("the random state", f"{name} generator differs", is_certain=False)


def _losses_of_optimizer(expected: Update, found: Update) -> Iterator[Loss]:
    if expected.optimizer_state and not found.optimizer_state:
        yield Loss("the optimizer's state", "it is empty")
    for tolerance in (_ROUNDED, _EXACT):
        names = differing(expected.optimizer_state, found.optimizer_state, tolerance)
        if names:
            yield Loss("the optimizer's state", _described(names), tolerance == _ROUNDED)
    added = [name for name in found.optimizer_state if name not in expected.optimizer_state]
    if added:
        yield Loss("the optimizer's state", _described(added), is_certain=False)


def _losses_of_buffers(original: Trace, resumed: Trace, peers: Traces) -> Iterator[Loss]:
    """Ranks may each have their own statistics, of which a checkpoint usually keeps one rank's."""
    names = differing(original.buffers, resumed.buffers)
    of_no_rank = [
        name
        for name in names
        if all(_gap(peer.buffers.get(name), resumed.buffers.get(name)) > _EXACT for peer in peers)
    ]
    if of_no_rank:
        yield Loss("buffers", _described(of_no_rank))
    # A cache that is built again on use may differ too.
    unstored = differing(original.unstored_buffers, resumed.unstored_buffers)
    if unstored:
        yield Loss("buffers", f"{unstored[0]} differs, and is not persistent", is_certain=False)


def _obstacle(original: Traces) -> Finding | None:
    moves = [math.hypot(*_move(update)) for trace in original for update in trace.updates]
    if not all(map(math.isfinite, moves)):
        template = "the weights are not finite, so no updates can be compared. Lower the rate"
        return Finding.not_verified("not finite", template)
    if not any(moves):
        template = "the updates after the save leave the weights as they are, and so show nothing"
        return Finding.not_verified("no update", template)
    return None


def _move(update: Update) -> list[float]:
    """Projections are linear, so this is the projection of the update."""
    return [
        after - before
        for name, sketch in update.weights_before.items()
        for before, after in zip(sketch[2:], update.weights_after[name][2:], strict=True)
    ]


def _gap(expected: Sketch | None, found: Sketch | None) -> float:
    """About the norm of two tensors' difference, as a share of the larger norm."""
    if expected is None or found is None:
        return math.inf
    return _share(expected[2:], found[2:], math.sqrt(max(expected[1], found[1])))


def _share(expected: Sequence[float], found: Sequence[float], norm: float) -> float:
    distance = math.dist(expected, found)
    if not distance:
        return 0
    return distance / norm if norm and math.isfinite(distance) else math.inf


def _mean_squares(traces: Traces) -> dict[str, float]:
    """Of each part of the optimizer's state. It is the same whether sharded or replicated."""
    totals: dict[str, tuple[float, float]] = {}
    for trace in traces:
        for name, (elements, squares, *_) in trace.updates[0].optimizer_state.items():
            elements_so_far, squares_so_far = totals.get(name, (0, 0))
            totals[name] = elements_so_far + elements, squares_so_far + squares
    return {name: squares / elements for name, (elements, squares) in totals.items() if elements}


def _are_close(expected: Sequence[float], found: Sequence[float]) -> bool:
    pairs = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(math.isclose(*p, rel_tol=_EXACT) for p in pairs)


def _rates_described(number: int, expected: Update, found: Update) -> str:
    for wanted, rate in zip(expected.rates, found.rates, strict=False):
        if not math.isclose(wanted, rate, rel_tol=_EXACT):
            return f"update {number} has a learning rate of {rate:.6g} in place of {wanted:.6g}"
    return f"update {number} has other parameter groups"


def _described(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1:,} more differ" if names[1:] else f"{names[0]} differs"
