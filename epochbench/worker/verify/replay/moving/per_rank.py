"""A model may count its own rank's samples, and rightly scale or reduce the count as it reads it.

The reference sees one rank, and so reads such a variable otherwise than the ranks do.
"""

import math
from dataclasses import replace
from typing import Literal

from epochbench.worker.verify.replay import joining
from epochbench.worker.verify.replay.moving import peers
from epochbench.worker.verify.replay.moving.courses import Courses
from epochbench.worker.verify.replay.moving.effect import Effect
from epochbench.worker.verify.replay.recording import Pass, Step
from epochbench.worker.verify.state import Variables, changed, only

_ROUNDING = 1e-6  # of a loss


def knows_the_ranks(courses: Courses, effect: Effect | None) -> bool:
    """By a collective, by asking torch, or by a constant such as one from the environment."""
    recording, step = courses.recording, courses.steps[0]
    knows = recording.communicates or recording.first_pass.asks_world_size
    knows = knows or bool(effect and effect.reader_knows_the_ranks)
    trials = courses.trials(step, step.passes)
    unmoved = courses.start.keys() - recording.moved
    constants = only(step.state, unmoved.intersection(changed(courses.start, step.state)))
    if effect and constants and not knows:
        with peers.watching() as dependence:  # a constant may guard a collective
            knows = trials.may_differ(effect.state, effect.state | constants)
        knows = knows or dependence.was_seen
    return bool(courses.group.largest(knows))


def state_that_explains_the_loss(
    courses: Courses, names: list[str]
) -> Literal["the ranks'", "one process's"] | None:
    """The one with which the reference comes clearly nearer to the engine's losses."""
    steps = courses.steps[: len(courses.on_ranks)]
    of_ranks = [[part.state or {} for part in step.passes] for step in steps]
    gaps = []
    for states in of_ranks, courses.in_one_process.before_pass:
        either_way = (_loss_gap(courses, names, states, whole=whole) for whole in (False, True))
        gaps.append(min(either_way))
    if gaps[0] < gaps[1] / 2:
        return "the ranks'"
    return "one process's" if gaps[1] < gaps[0] / 2 else None


def replay_from_one_process(courses: Courses, names: list[str]) -> None:
    """The replay then shows whether the ranks' gradients are those of one process's state."""
    courses.recording.state_follows_ranks = True
    for step, states in zip(courses.steps, courses.in_one_process.before_pass, strict=True):
        step.passes = _with_state(step.passes, states, names)


def _loss_gap(
    courses: Courses, names: list[str], states: list[list[Variables]], *, whole: bool
) -> float:
    """From the engine's, over all steps: on the `whole` batches, or on the ranks' shares."""
    reference, gaps = courses.reference, []
    for step, before_pass in zip(courses.steps[: len(courses.on_ranks)], states, strict=False):
        assert step.read
        passes = joining.with_batches(reference, courses.whole_passes(step)) if whole else None
        reference.load(step.before)
        loss = _loss(courses, step, _with_state(passes or step.passes, before_pass, names))
        by_rank = courses.group.gather((loss, step.read.loss), tuple[float, float])
        own, engines = map(sum, zip(*by_rank, strict=True))
        gaps.append(abs(own - engines) + _ROUNDING * abs(engines))
    total = math.hypot(*gaps)
    return math.inf if math.isnan(total) else total


def _loss(courses: Courses, step: Step, passes: list[Pass]) -> float:
    try:
        with joining.batch_norm_as_on_the_ranks(courses.reference, courses.recording, passes[0]):
            return courses.reference.run_alone(step, passes).loss
    except Exception:  # the state may have a row for each sample of another batch
        return math.nan


def _with_state(passes: list[Pass], states: list[Variables], names: list[str]) -> list[Pass]:
    pairs = zip(passes, states, strict=True)
    return [replace(part, state=(part.state or {}) | only(state, names)) for part, state in pairs]
