"""Judges the gradients of the trials against the recorded ones.

A match shows by itself that the replay was faithful. A difference makes a script wrong only where
nothing but the script can explain it. Any other leaves it not verified.
"""

import math
import statistics

from epochbench.results import findings
from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker.script.replay import state
from epochbench.worker.script.replay.evidence import Comparison, Evidence

_PLAINLY = 0.1  # a difference that no auxiliary loss over each rank's own batch would make
_ABOUT_EQUAL = 1.3  # the most by which two norms differ if only their random draws do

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


class Judge:
    def __init__(self, evidence: Evidence, *, is_under_trainer: bool) -> None:
        self._evidence = evidence
        self._is_under_trainer = is_under_trainer  # of transformers

    def findings(self, interruption: str | None = None) -> Findings:
        evidence = self._evidence
        found = Findings()
        comparisons = evidence.comparisons()
        rounds = evidence.recordings[0].rounds.values()
        optimizers = {
            gradients.optimizer for recorded in rounds for gradients in recorded.gradients
        }
        found.add(state.judge_buffers(evidence))
        found.add(state.judge_edits(evidence))
        for optimizer in sorted(optimizers or {0}):
            own = [each for each in comparisons if each.recorded.optimizer == optimizer]
            finding = self._judge_gradients(own, interruption)
            found.add(finding or state.judge_clipping(evidence, own))
        for each in (each for each in comparisons if each.matches):
            found.checks += ["replay", "whole batch"] if each.is_whole else ["replay"]
            found.measured(each.difference)
        return found

    def _judge_gradients(
        self, trials: list[Comparison], interruption: str | None
    ) -> Finding | None:
        """A trial is of the whole batch, or of one rank's share. Either kind can clear a script."""
        evidence = self._evidence
        wholes = [each for each in trials if each.is_whole]
        shares = [each for each in trials if not each.is_whole]
        off = [each for each in trials if not each.matches and evidence.is_telling(each)]
        off_wholes = [each for each in off if each.is_whole and each.outcome.is_exact]
        off_shares = [each for each in off if not each.is_whole]
        if wholes and all(each.matches for each in wholes):
            return state.judge_inputs(evidence)
        if any(each.matches for each in wholes) and not off_wholes and not off_shares:
            return self._split(trials)

        scaled = self._scaled(wholes)
        # Rank 0's share proves little, as the script is rank 0 at 1x1 too.
        if not off_shares and any(each.matches and each.outcome.trial.rank for each in shares):
            if not evidence.has_same_batch:
                return state.judge_inputs(evidence)
            if scaled:
                is_smaller = float(scaled.figures["ratio"]) < 1
                return scaled.because(_SUMMED_LOSS) if is_smaller else scaled
            if not off_wholes:
                return state.judge_inputs(evidence) or self._split(trials)
            if all(each.matches for each in shares):
                return _CLIPS_OWN if _is_clipped_early(off_wholes[0]) else _DEPENDS_ON_SPLIT

        # Summed gradients of a summed loss differ by a factor in each share, and are right.
        if not any(1 / _ABOUT_EQUAL < each.norm_ratio < _ABOUT_EQUAL for each in wholes):
            scaled = scaled or self._scaled(shares)
        return scaled or self._plainly_off(off_wholes, off_shares) or self._doubt(off, interruption)

    def _scaled(self, comparisons: list[Comparison]) -> Finding | None:
        """If one factor explains all that differs."""
        evidence = self._evidence
        comparisons = list(filter(evidence.is_telling, comparisons))
        factors = [each.factor for each in comparisons if each.factor and not each.matches]
        if not factors or len(factors) < len(comparisons):
            return None
        if not all(evidence.is_near(factor, factors[0]) for factor in factors):
            return None
        ratio, cause = statistics.fmean(factors), None
        if evidence.is_near(ratio, evidence.ranks):
            cause = findings.summed(evidence.ranks, "they")
            if evidence.has_same_loss(comparisons[0], times=evidence.ranks):
                cause = _MULTIPLIED_BY_TRAINER if self._is_under_trainer else _MULTIPLIED
        elif evidence.is_near(ratio, 1 / evidence.ranks):
            cause = findings.divided_twice(evidence.ranks, "they")
        elif len(factors) < 2 or not evidence.is_repeatable or abs(ratio - 1) < _PLAINLY:
            return None
        shares_tensors = any(r.shares_tensors for r in evidence.rounds(comparisons[0].outcome))
        if shares_tensors and ratio < 1 and evidence.has_same_loss(comparisons[0]):
            cause = _CUT_OFF
        template = "its gradients are {ratio:.2g} times those at 1x1, on the same samples."
        return Finding.wrong("gradient scale", template, ratio=ratio).because(cause)

    def _plainly_off(self, wholes: list[Comparison], shares: list[Comparison]) -> Finding | None:
        """A difference that neither chance nor the replay itself can have made."""
        evidence = self._evidence
        if not evidence.is_repeatable:
            return None
        for each in (*wholes, *shares):
            outcome = each.outcome
            if each.difference < _PLAINLY or not (outcome.is_exact and outcome.is_in_its_epoch):
                continue
            exchanges = evidence.exchanges(outcome)
            if each.is_whole:
                has_same_loss = evidence.has_same_loss(each)
                is_share_off = any(not share.factor for share in shares)
                if has_same_loss or is_share_off or (shares and not outcome.has_split):
                    return _differs(each).because(_CUT_OFF if has_same_loss and exchanges else None)
                continue
            has_ranks_batch = not evidence.has_same_batch or outcome.parts == evidence.ranks
            if has_ranks_batch and not exchanges and not each.factor:
                return _differs(each)
        return None

    def _split(self, comparisons: list[Comparison]) -> Finding | None:
        """Where the whole batch could not be replayed exactly, other signs of the split."""
        evidence = self._evidence
        wholes = [each for each in comparisons if each.is_whole and not each.matches]
        shares = [each for each in comparisons if not each.is_whole and each.matches]
        if not evidence.has_same_batch:
            return None
        if wholes and not shares:
            return self._doubt(wholes, None)
        if all(each.outcome.parts == evidence.ranks for each in shares):
            return None
        for each in shares if not any(each.is_weighted for each in shares) else ():
            tokens = [sum(part.tokens for part in r.passes) for r in evidence.rounds(each.outcome)]
            if min(tokens) and not evidence.is_near(min(tokens), max(tokens)):
                return _DEPENDS_ON_SPLIT
        # A sum over the samples is smaller on each rank, and so is its gradient.
        is_smaller = [
            each.norm_ratio * math.sqrt(evidence.ranks) < 1
            and abs(evidence.rounds(each.outcome)[0].passes[0].loss * math.sqrt(evidence.ranks))
            < abs(each.outcome.loss) / len(evidence.rounds(each.outcome)[0].passes)
            for each in wholes
        ]
        return _DEPENDS_ON_SPLIT if is_smaller and all(is_smaller) else None

    def _doubt(self, off: list[Comparison], interruption: str | None) -> Finding:
        evidence = self._evidence
        if not off:
            why = interruption or "no replayed step had a finite gradient that could be compared"
            return cannot_replay(why)
        worst = max(off, key=lambda each: (each.outcome.is_exact, each.outcome.is_at_its_step))
        if worst.outcome.replaced and not worst.outcome.is_fed:
            why = "its samples could not all be fed to it. Read them through a DataLoader"
        elif evidence.noise is not None and not evidence.is_repeatable:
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
