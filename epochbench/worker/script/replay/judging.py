"""Judges the gradients of the trials against the recorded ones.

A match shows by itself that the replay was faithful. A difference makes a script wrong only where
nothing but the script can explain it. Any other leaves it not verified.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from epochbench.results import findings
from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker.script.events import Reading
from epochbench.worker.script.replay.recording import Gradients, Recording, Round
from epochbench.worker.script.replay.replayer import Outcome
from epochbench.worker.script.tape import Player

_PLAINLY = 0.1  # a difference that no auxiliary loss over each rank's own batch would make
_SMALL_SHARE = 0.02  # of the whole norm. A smaller gradient is held to the rounding of this
_REPEATABLE = 0.05  # of the tolerance: how far one trial may differ from itself

_CUT_OFF = Cause.of(
    "no gradient through a collective",
    "the loss has the same value, but no gradient flows back through what the ranks exchange. "
    "Use the collectives in torch.distributed.nn.functional",
)
_MULTIPLIED = Cause.of("multiplied loss", "its loss is multiplied by the ranks")
_MULTIPLIED_BY_TRAINER = Cause.of(
    "multiplied loss",
    "its loss is multiplied by the ranks. The Trainer does that for a model that takes **kwargs, "
    "even if the model ignores num_items_in_batch. Set trainer.model_accepts_loss_kwargs = False",
)
_SUMMED_LOSS = Cause.of(
    "summed loss",
    "its loss is a sum over the samples, or is divided by the global batch, and the ranks' "
    "gradients are averaged too. Take the mean over each rank's samples",
)
_CLIPS_OWN = Finding.wrong(
    "clipping differs",
    "each rank clips its own gradient before they are averaged, so the mean differs from the "
    "clipped gradient at 1x1. Clip after the all-reduce.",
)
_DEPENDS_ON_SPLIT = Finding.not_verified(
    "depends on the split",
    "its loss depends on how the global batch is split, so it trains otherwise than at 1x1. If "
    "it is a mean over tokens, divide their sum by the count of all ranks' tokens",
)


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


class Judge:
    def __init__(
        self,
        recordings: list[Recording],
        player: Player,
        outcomes: list[Outcome],
        *,
        has_same_batch: bool,
        is_under_trainer: bool,
        tolerance: float,
    ) -> None:
        self._recordings = recordings
        self._ranks = len(recordings)
        self._player = player
        self._has_same_batch = has_same_batch
        self._is_under_trainer = is_under_trainer  # of transformers
        self._tolerance = tolerance
        self._outcomes = [outcome for outcome in outcomes if not outcome.is_void]
        self._first: dict[object, Outcome] = {}
        self._again: tuple[Outcome, Outcome] | None = None
        for outcome in self._outcomes:
            first = self._first.setdefault(outcome.trial, outcome)
            if first is not outcome:
                self._again = first, outcome
        self._noise = _distance(*self._again) if self._again else None
        # Whether its gradients depend on nothing but what the replay sets.
        self._is_repeatable = self._noise is not None and self._noise < _REPEATABLE * tolerance

    def findings(self, interruption: str | None = None) -> Findings:
        found = Findings()
        outcomes = [o for o in self._first.values() if not o.trial.changes_buffers]
        comparisons = [self._compare(o, index) for o in outcomes for index in o.readings]
        rounds = self._recordings[0].rounds.values()
        optimizers = {
            gradients.optimizer for recorded in rounds for gradients in recorded.gradients
        }
        found.add(self._judge_buffers())
        found.add(self._judge_edits())
        for optimizer in sorted(optimizers or {0}):
            own = [each for each in comparisons if each.recorded.optimizer == optimizer]
            finding = self._judge_gradients(own, interruption)
            found.add(finding or self._judge_clipping(own))
        for each in (each for each in comparisons if each.matches):
            found.checks += ["replay", "whole batch"] if each.is_whole else ["replay"]
            found.measured(each.difference)
        return found

    def _rounds(self, outcome: Outcome) -> list[Round]:
        return [recording.rounds[outcome.trial.step] for recording in self._recordings]

    def _exchanges(self, outcome: Outcome) -> bool:
        """Whether the ranks sent each other anything on the way to their loss."""
        return any(each.shares_tensors or each.shared_numbers for each in self._rounds(outcome))

    def _compare(self, outcome: Outcome, index: int) -> Comparison:
        rank, reading = outcome.trial.rank, outcome.readings[index]
        recorded = self._rounds(outcome)[rank or 0].gradients[index]
        names = reading.own.names
        expected = self._rows(recorded, recorded.reduced if rank is None else recorded.own, reading)
        replayed = (reading.reduced if recorded.clipped_from else reading.applied).rows
        is_off = self._is_off(expected, replayed)
        norm_ratio = _share(expected, replayed)
        is_parallel = not self._is_off(expected, replayed * norm_ratio).any()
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
                self._is_near(norm_ratio, w) for w in self._weights(outcome)
            )
            # Code of its own has clipped both to one norm.
            norms = self._player.get(recorded.applied_norms).norm(), reading.applied.sizes.norm()
            is_clipped = not recorded.clipped_from and math.isclose(
                *map(float, norms), rel_tol=1e-4
            )
            if comparison.is_weighted or is_clipped:
                comparison.matches = True
                comparison.difference = _share(expected - replayed * norm_ratio, expected)
        return comparison

    def _rows(self, recorded: Gradients, tree: object, reading: Reading) -> Tensor:
        """In the order that the weights have at 1x1."""
        row_of = {name: row for row, name in enumerate(recorded.names)}
        rows: Tensor = self._player.get(tree)
        return rows[[row_of[name] for name in reading.own.names]]

    def _is_off(self, expected: Tensor, replayed: Tensor) -> Tensor:
        sizes = replayed.norm(dim=1).clamp(min=_SMALL_SHARE * float(replayed.norm()))
        is_off: Tensor = ~((expected - replayed).norm(dim=1) <= self._tolerance * sizes)
        return is_off

    def _is_near(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self._tolerance)

    def _weights(self, outcome: Outcome) -> Iterator[float]:
        """This rank's share of each number that the ranks exchanged, such as a count of tokens."""
        for numbers in zip(*(r.shared_numbers for r in self._rounds(outcome)), strict=False):
            if min(numbers) >= 0 < sum(numbers):
                yield numbers[outcome.trial.rank or 0] / statistics.fmean(numbers)

    def _counts(self, comparison: Comparison) -> bool:
        """Whether a difference tells anything. At another step, the script may do other things."""
        outcome = comparison.outcome
        return outcome.is_at_its_step or (self._is_repeatable and outcome.is_in_its_epoch)

    def _judge_gradients(self, all_: list[Comparison], interruption: str | None) -> Finding | None:
        wholes = [each for each in all_ if each.is_whole]
        shares = [each for each in all_ if not each.is_whole]
        off = [each for each in all_ if not each.matches and self._counts(each)]
        off_wholes = [each for each in off if each.is_whole and each.outcome.is_exact]
        off_shares = [each for each in off if not each.is_whole]
        scaled = self._scaled([each for each in wholes if self._counts(each)])
        if wholes and all(each.matches for each in wholes):
            return self._judge_inputs()
        if any(each.matches for each in wholes) and not off_wholes and not off_shares:
            return self._split(all_)
        if not off_shares and any(each.matches and each.outcome.trial.rank for each in shares):
            if not self._has_same_batch:
                return self._judge_inputs()
            if scaled:
                return scaled.because(
                    _SUMMED_LOSS if float(scaled.figures["ratio"]) < 1 else scaled.cause
                )
            if not off_wholes:
                return self._judge_inputs() or self._split(all_)
            if all(each.matches for each in shares):
                return _CLIPS_OWN if _is_clipped_early(off_wholes[0]) else _DEPENDS_ON_SPLIT
        # A loss that is a sum over the samples differs by a factor in each share, and is right.
        if not any(abs(math.log(each.norm_ratio or 1e-9)) < math.log(1.3) for each in wholes):
            scaled = scaled or self._scaled([each for each in shares if self._counts(each)])
        return scaled or self._plainly_off(off_wholes, off_shares) or self._doubt(off, interruption)

    def _scaled(self, comparisons: list[Comparison]) -> Finding | None:
        factors = [each.factor for each in comparisons if each.factor and not each.matches]
        if not factors or len(factors) < len(comparisons):
            return None
        if not all(self._is_near(factor, factors[0]) for factor in factors):
            return None
        ratio, cause = statistics.fmean(factors), None
        if self._is_near(ratio, self._ranks):
            cause = findings.summed(self._ranks, "they")
            if self._has_same_loss(comparisons[0], times=self._ranks):
                cause = _MULTIPLIED_BY_TRAINER if self._is_under_trainer else _MULTIPLIED
        elif self._is_near(ratio, 1 / self._ranks):
            cause = findings.divided_twice(self._ranks, "they")
        elif len(factors) < 2 or not self._is_repeatable or abs(ratio - 1) < _PLAINLY:
            return None
        shares_tensors = any(r.shares_tensors for r in self._rounds(comparisons[0].outcome))
        if shares_tensors and ratio < 1 and self._has_same_loss(comparisons[0]):
            cause = _CUT_OFF
        template = "its gradients are {ratio:.2g} times those at 1x1, on the same samples."
        return Finding.wrong("gradient scale", template, ratio=ratio).because(cause)

    def _plainly_off(self, wholes: list[Comparison], shares: list[Comparison]) -> Finding | None:
        if not self._is_repeatable:
            return None
        for each in (*wholes, *shares):
            outcome = each.outcome
            if each.difference < _PLAINLY or not (outcome.is_exact and outcome.is_in_its_epoch):
                continue
            exchanges = self._exchanges(outcome)
            if each.is_whole:
                has_same_loss = self._has_same_loss(each)
                is_share_off = any(not share.factor for share in shares)
                if has_same_loss or is_share_off or (shares and not outcome.has_split):
                    return _differs(each).because(_CUT_OFF if has_same_loss and exchanges else None)
                continue
            has_ranks_batch = not self._has_same_batch or outcome.parts == self._ranks
            if has_ranks_batch and not exchanges and not each.factor:
                return _differs(each)
        return None

    def _has_same_loss(self, comparison: Comparison, times: int = 1) -> bool:
        rounds, rank = self._rounds(comparison.outcome), comparison.outcome.trial.rank
        rounds = rounds if rank is None else [rounds[rank]]
        loss = statistics.fmean(sum(part.loss for part in r.passes) for r in rounds)
        return math.isclose(loss, times * comparison.outcome.loss, rel_tol=self._tolerance / 10)

    def _split(self, comparisons: list[Comparison]) -> Finding | None:
        """Where the whole batch could not be replayed exactly, other signs of the split."""
        wholes = [each for each in comparisons if each.is_whole and not each.matches]
        shares = [each for each in comparisons if not each.is_whole and each.matches]
        if not self._has_same_batch:
            return None
        if wholes and not shares:
            return self._doubt(wholes, None)
        if all(each.outcome.parts == self._ranks for each in shares):
            return None
        for each in shares if not any(each.is_weighted for each in shares) else ():
            tokens = [sum(part.tokens for part in r.passes) for r in self._rounds(each.outcome)]
            if min(tokens) and not self._is_near(min(tokens), max(tokens)):
                return _DEPENDS_ON_SPLIT
        # A sum over the samples is smaller on each rank, and so is its gradient.
        is_smaller = [
            each.norm_ratio * math.sqrt(self._ranks) < 1
            and abs(self._rounds(each.outcome)[0].passes[0].loss * math.sqrt(self._ranks))
            < abs(each.outcome.loss) / len(self._rounds(each.outcome)[0].passes)
            for each in wholes
        ]
        return _DEPENDS_ON_SPLIT if is_smaller and all(is_smaller) else None

    def _judge_inputs(self) -> Finding | None:
        """Inputs that were replaced must have differed by chance, and not by the script's rule."""
        if not self._again:
            return None
        first, again = self._again
        is_by_rule = first.is_fed and bool(first.replaced) and first.replaced == again.replaced
        if first.trial.rank is None and self._is_repeatable:  # then nothing is left to chance
            is_by_rule |= any(
                each.is_fed and each.replaced and not self._exchanges(each)
                for each in self._outcomes
            )
        if is_by_rule:
            return Finding.not_verified(
                "other inputs",
                "from the same batch, it makes other inputs for its model than at 1x1. Prepare "
                "them alike on every rank, with statistics of the whole data set",
            )
        return None

    def _doubt(self, off: list[Comparison], interruption: str | None) -> Finding:
        if not off:
            why = interruption or "no replayed step had a finite gradient that could be compared"
            return cannot_replay(why)
        worst = max(off, key=lambda each: (each.outcome.is_exact, each.outcome.is_at_its_step))
        if worst.outcome.replaced and not worst.outcome.is_fed:
            why = "its samples could not all be fed to it. Read them through a DataLoader"
        elif self._noise is not None and not self._is_repeatable:
            why = "it depends on something that is not recorded, such as a generator of its own"
        else:
            why = interruption or "the replay cannot tell whether the script is to blame"
        return Finding.not_verified(
            "replay differs",
            "at step {step}, the gradient of {name} differs by {difference:.2g} of its norm from "
            "that at 1x1, but {why}",
            step=worst.outcome.trial.step,
            name=worst.name,
            difference=worst.difference,
            why=why,
        )

    def _judge_clipping(self, comparisons: list[Comparison]) -> Finding | None:
        for each in (each for each in comparisons if each.matches and each.recorded.clipped_from):
            reading = each.reading
            recorded = self._rows(each.recorded, each.recorded.applied_norms, reading)
            if reading.clipped_from is None:
                was_active = not torch.equal(
                    *map(self._player.get, (each.recorded.reduced, each.recorded.applied))
                )
                is_comparable = was_active or each.is_whole
            else:
                is_comparable = each.outcome.clipped_alike or each.is_whole
            if (
                is_comparable
                and self._is_off(recorded[:, None], reading.applied.sizes[:, None]).any()
            ):
                return Finding.wrong(
                    "clipping differs",
                    "at step {step}, its clipping leaves a norm of {norm:.3g}, and at 1x1 a norm "
                    "of {expected:.3g}. Clip by the norm of the whole gradient, as "
                    "torch.nn.utils.clip_grad_norm_ does.",
                    step=each.outcome.trial.step,
                    norm=float(recorded.norm()),
                    expected=float(reading.applied.sizes.norm()),
                )
        return None

    def _judge_edits(self) -> Finding | None:
        """With a larger batch, a decay or an average may rightly be made stronger."""
        for outcome in self._outcomes if self._has_same_batch else ():
            if outcome.edited_otherwise and outcome.is_at_its_step and outcome.is_exact:
                return Finding.not_verified(
                    "edits weights",
                    "at step {step}, it changes {name} outside its optimizer, and otherwise than "
                    "at 1x1. Make a decay or a moving average the same at any number of ranks",
                    step=outcome.trial.step,
                    name=outcome.edited_otherwise,
                )
        return None

    def _judge_buffers(self) -> Finding | None:
        probe = next((outcome for outcome in self._outcomes if outcome.changed_buffers), None)
        if not (probe and self._again and self._is_repeatable):
            return None
        effect = _distance(self._again[1], probe)
        if effect is None or effect <= max(1e-5, 10 * (self._noise or 0)):
            return None
        return Finding.wrong(
            "buffers differ",
            "buffers such as {name} feed its loss, and do not move as they would at 1x1. Update "
            "them from the samples of all ranks.",
            name=probe.changed_buffers[0],
        )


def cannot_replay(why: str) -> Finding:
    return Finding.not_verified("not replayed", "it could not be replayed at 1x1: {why}", why=why)


def _is_clipped_early(whole: Comparison) -> bool:
    clipped_from = whole.reading.clipped_from
    is_active = clipped_from is not None and not clipped_from.allclose(whole.reading.applied.sizes)
    return whole.recorded.clips_own and is_active


def _differs(comparison: Comparison) -> Finding:
    rank = comparison.outcome.trial.rank
    return Finding.wrong(
        "replay differs",
        "at step {step}, {whose} gradient of {name} differs by {difference:.2g} of its norm from "
        "that at 1x1, on the same samples.",
        step=comparison.outcome.trial.step,
        whose="the" if rank is None else f"rank {rank}'s",
        name=comparison.name,
        difference=comparison.difference,
    )


def _distance(first: Outcome, second: Outcome) -> float | None:
    """Between the gradients of two runs of a trial."""
    pairs = [
        (first.readings[index].reduced.rows, second.readings[index].reduced.rows)
        for index in first.readings.keys() & second.readings.keys()
    ]
    return max((_share(one - other, one) for one, other in pairs), default=None)


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part.norm() / whole.norm()) if part.any() else 0.0
