"""Sets the gradients of each trial beside the recorded ones. It gives no verdict."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from epochbench.worker.script.events import Reading
from epochbench.worker.script.replay.recording import Gradients, Recording, Round
from epochbench.worker.script.replay.replayer import Outcome
from epochbench.worker.script.tape import Player

_SMALL_SHARE = 0.02  # of the whole norm. A smaller gradient is held to the rounding of this
_REPEATABLE = 0.05  # of the tolerance: how far one trial may differ from itself


@dataclass
class Comparison:
    """One optimizer's recorded gradient, against that of one trial."""

    outcome: Outcome
    recorded: Gradients
    reading: Reading
    name: str  # of the weight that is furthest off
    difference: float  # over the weights that are off, as a share of their gradients' norm
    matches: bool
    factor: float | None  # recorded / replayed, if that is all that they differ by
    norm_ratio: float
    is_weighted: bool = False  # it matches, with a weight that the ranks worked out together

    @property
    def is_whole(self) -> bool:
        return self.outcome.trial.rank is None


class Evidence:
    def __init__(
        self,
        recordings: list[Recording],
        player: Player,
        outcomes: list[Outcome],
        *,
        has_same_batch: bool,
        tolerance: float,
    ) -> None:
        self.recordings = recordings
        self.ranks = len(recordings)
        self.player = player
        self.has_same_batch = has_same_batch
        self.tolerance = tolerance
        self.outcomes = [outcome for outcome in outcomes if not outcome.is_void]
        self._first: dict[object, Outcome] = {}
        self.again: tuple[Outcome, Outcome] | None = None
        for outcome in self.outcomes:
            first = self._first.setdefault(outcome.trial, outcome)
            if first is not outcome:
                self.again = first, outcome
        self.noise = distance(*self.again) if self.again else None
        # Whether its gradients depend on nothing but what the replay sets.
        self.is_repeatable = self.noise is not None and self.noise < _REPEATABLE * tolerance

    def comparisons(self) -> list[Comparison]:
        outcomes = (each for each in self._first.values() if not each.trial.changes_buffers)
        return [self._compare(each, index) for each in outcomes for index in each.readings]

    def rounds(self, outcome: Outcome) -> list[Round]:
        return [recording.rounds[outcome.trial.step] for recording in self.recordings]

    def exchanges(self, outcome: Outcome) -> bool:
        """Whether the ranks sent each other anything on the way to their loss."""
        return any(each.shares_tensors or each.shared_numbers for each in self.rounds(outcome))

    def rows(self, recorded: Gradients, tree: object, reading: Reading) -> Tensor:
        """In the order that the weights have at 1x1."""
        row_of = {name: row for row, name in enumerate(recorded.names)}
        rows: Tensor = self.player.get(tree)
        return rows[[row_of[name] for name in reading.own.names]]

    def is_off(self, expected: Tensor, replayed: Tensor) -> Tensor:
        sizes = replayed.norm(dim=1).clamp(min=_SMALL_SHARE * float(replayed.norm()))
        is_off: Tensor = ~((expected - replayed).norm(dim=1) <= self.tolerance * sizes)
        return is_off

    def is_near(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self.tolerance)

    def is_telling(self, comparison: Comparison) -> bool:
        """Whether a difference tells anything. At another step, the script may do other things."""
        outcome = comparison.outcome
        return outcome.is_at_its_step or (self.is_repeatable and outcome.is_in_its_epoch)

    def has_same_loss(self, comparison: Comparison, times: int = 1) -> bool:
        rounds, rank = self.rounds(comparison.outcome), comparison.outcome.trial.rank
        rounds = rounds if rank is None else [rounds[rank]]
        loss = statistics.fmean(sum(part.loss for part in r.passes) for r in rounds)
        return math.isclose(loss, times * comparison.outcome.loss, rel_tol=self.tolerance / 10)

    def _compare(self, outcome: Outcome, index: int) -> Comparison:
        rank, reading = outcome.trial.rank, outcome.readings[index]
        recorded = self.rounds(outcome)[rank or 0].gradients[index]
        names = reading.own.names
        expected = self.rows(recorded, recorded.reduced if rank is None else recorded.own, reading)
        replayed = (reading.reduced if recorded.clipped_from else reading.applied).rows
        is_off = self.is_off(expected, replayed)
        norm_ratio = _share(expected, replayed)
        is_parallel = not self.is_off(expected, replayed * norm_ratio).any()
        judged = is_off if is_off.any() else ~is_off
        comparison = Comparison(
            outcome,
            recorded,
            reading,
            name=names[int(((expected - replayed).norm(dim=1) * judged).argmax())],
            difference=_share((expected - replayed)[judged], replayed[judged]),
            matches=not is_off.any(),
            factor=norm_ratio if is_parallel else None,
            norm_ratio=norm_ratio,
        )
        if rank is not None and is_parallel and not comparison.matches:
            comparison.is_weighted = any(
                self.is_near(norm_ratio, w) for w in self._weights(outcome)
            )
            # Code of its own has clipped both to one norm.
            norms = self.player.get(recorded.applied_norms).norm(), reading.applied.sizes.norm()
            is_clipped = not recorded.clipped_from and math.isclose(
                *map(float, norms), rel_tol=1e-4
            )
            if comparison.is_weighted or is_clipped:
                comparison.matches = True
                comparison.difference = _share(expected - replayed * norm_ratio, expected)
        return comparison

    def _weights(self, outcome: Outcome) -> Iterator[float]:
        """This rank's share of each number that the ranks exchanged, such as a count of tokens."""
        for numbers in zip(*(r.shared_numbers for r in self.rounds(outcome)), strict=False):
            if min(numbers) >= 0 < sum(numbers):
                yield numbers[outcome.trial.rank or 0] / statistics.fmean(numbers)


def distance(first: Outcome, second: Outcome) -> float | None:
    """Between the gradients of two runs of a trial."""
    pairs = [
        (first.readings[index].reduced.rows, second.readings[index].reduced.rows)
        for index in first.readings.keys() & second.readings.keys()
    ]
    return max((_share(one - other, one) for one, other in pairs), default=None)


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part.norm() / whole.norm()) if part.any() else 0.0
