"""Judges what the replay shows besides gradients: inputs, clipping, edited weights and buffers."""

import torch

from epochbench.results.findings import Finding
from epochbench.worker.script.replay.evidence import Comparison, Evidence, distance


def judge_inputs(evidence: Evidence) -> Finding | None:
    """Inputs that were replaced must have differed by chance, and not by the script's rule."""
    if not evidence.again:
        return None
    first, again = evidence.again
    is_by_rule = first.is_fed and bool(first.replaced) and first.replaced == again.replaced
    if first.trial.rank is None and evidence.is_repeatable:  # then nothing is left to chance
        is_by_rule |= any(
            each.is_fed and each.replaced and not evidence.exchanges(each)
            for each in evidence.outcomes
        )
    if is_by_rule:
        return Finding.not_verified(
            "other inputs",
            "from the same batch, it makes other inputs for its model than at 1x1. Prepare "
            "them alike on every rank, with statistics of the whole data set",
        )
    return None


def judge_clipping(evidence: Evidence, comparisons: list[Comparison]) -> Finding | None:
    for each in (each for each in comparisons if each.matches and each.recorded.clipped_from):
        reading = each.reading
        recorded = evidence.rows(each.recorded, each.recorded.applied_norms, reading)
        if reading.clipped_from is None:
            was_active = not torch.equal(
                *map(evidence.player.get, (each.recorded.reduced, each.recorded.applied))
            )
            is_comparable = was_active or each.is_whole
        else:
            is_comparable = each.outcome.clipped_alike or each.is_whole
        if (
            is_comparable
            and evidence.is_off(recorded[:, None], reading.applied.sizes[:, None]).any()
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


def judge_edits(evidence: Evidence) -> Finding | None:
    """With a larger batch, a decay or an average may rightly be made stronger."""
    for outcome in evidence.outcomes if evidence.has_same_batch else ():
        if outcome.edited_otherwise and outcome.is_at_its_step and outcome.is_exact:
            return Finding.not_verified(
                "edits weights",
                "at step {step}, it changes {name} outside its optimizer, and otherwise than "
                "at 1x1. Make a decay or a moving average the same at any number of ranks",
                step=outcome.trial.step,
                name=outcome.edited_otherwise,
            )
    return None


def judge_buffers(evidence: Evidence) -> Finding | None:
    probe = next((outcome for outcome in evidence.outcomes if outcome.changed_buffers), None)
    if not (probe and evidence.again and evidence.is_repeatable):
        return None
    effect = distance(evidence.again[1], probe)
    if effect is None or effect <= max(1e-5, 10 * (evidence.noise or 0)):
        return None
    return Finding.wrong(
        "buffers differ",
        "buffers such as {name} feed its loss, and do not move as they would at 1x1. Update "
        "them from the samples of all ranks.",
        name=probe.changed_buffers[0],
    )
