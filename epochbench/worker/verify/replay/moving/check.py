"""Holds the variables that moved on the ranks to one process's on the same global batches."""

from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker.verify.replay import joining
from epochbench.worker.verify.replay.moving import constants, per_rank
from epochbench.worker.verify.replay.moving.courses import Courses
from epochbench.worker.verify.replay.moving.effect import Effect, find_effect
from epochbench.worker.verify.replay.moving.one_process import CannotFollowError
from epochbench.worker.verify.replay.moving.other_values import (
    counts_calls,
    disturbed,
    extrapolated,
    is_counter,
)
from epochbench.worker.verify.replay.recording import Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables, only, values

_MOST_EARLIER_STEPS = 8

_OWN_SAMPLES = Cause.of(
    "own samples", "it follows one rank's samples only. Reduce over the ranks what goes into it"
)
_NOT_FOLLOWED = (
    "its state feeds the loss, and one process cannot take the global batch to compare it ({error})"
)
_NOT_REPEATED = "{name} feeds the loss and changed in the timed run, which the check cannot repeat"
_MAY_MAKE_UP = (
    "{name} is not one process's, and can feed the loss. The model depends on the ranks and may "
    "make up for that, but its first steps do not show it. Keep {name} for all ranks' samples"
)
_STARTED_TOO_LATE = (
    "{name} feeds the loss, and may follow what each rank has collected over more steps than the "
    "check can keep"
)
_ON_A_SHARDED_WEIGHT = (
    "{name} feeds the loss, and is an attribute of a weight that the engine replaces. Make it a "
    "buffer"
)


def check(reference: Reference, recording: Recording, findings: Findings) -> None:
    """All ranks call this together, and reach the same verdict."""
    courses = Courses(reference, recording, is_approximate=findings.approximate)
    if not courses.names:
        return
    findings.checks.append("state")
    if not recording.has_lead_in:
        findings.add(constants.check(courses))
    findings.may_act_later = frozenset(courses.filling())
    try:
        if _needs_whole_batches(courses):
            _judge(courses, findings)
    except CannotFollowError as error:
        findings.add(Finding.not_verified("state not followed", _NOT_FOLLOWED, error=str(error)))


def check_unseen(reference: Reference, recording: Recording) -> Finding | None:
    """For variables that changed in the timed run, and not in as many steps of the check."""
    courses = Courses(reference, recording, is_approximate=False)
    trials = courses.trials(courses.early_step, courses.early_step.passes)
    now = reference.start | only(courses.early_step.state, recording.moved)
    for name in sorted(recording.unseen & now.keys()):
        if trials.may_differ(now, disturbed(reference.start, now, [name], 1 / 2)):
            return Finding.not_verified("state not repeated", _NOT_REPEATED, name=name)
    return None


def states_at_updates(reference: Reference, recording: Recording) -> dict[int, Variables]:
    """One process's, by the step's number. There are none if it cannot take the global batch."""
    try:
        return Courses(reference, recording, is_approximate=False).in_one_process.at_update
    except CannotFollowError:
        return {}


def _needs_whole_batches(courses: Courses) -> bool:
    if not (courses.edited or _may_feed_the_loss(courses)):
        return False
    # The batches of many ranks may not fit one device.
    is_small = courses.reference.case.layout.dp_size <= 2
    return is_small or courses.recording.communicates or _batch_matters(courses)


def _may_feed_the_loss(courses: Courses) -> bool:
    """Two passes settle it for most workloads, such as those with batch norm."""
    start, last = courses.start, courses.on_ranks[-1]
    own_samples = courses.reference.case.micro_batch * courses.steps_taken
    counters = [name for name in courses.names if is_counter(last.get(name))]
    # Only one process can show how far any other counter gets in the baseline.
    all_count_calls = all(counts_calls(start.get(n), last[n], own_samples) for n in counters)
    if courses.group.largest(not all_count_calls):
        return True
    step = courses.early_step  # a weight that is annealed has not reached its end there
    trials = courses.trials(step, step.passes)
    early = courses.reference.state.copy() | only(step.state, courses.recording.moved)
    late = disturbed(start, last, courses.names, courses.to_the_end)
    differ = trials.may_differ(early, early | only(late, courses.names))
    return bool(courses.group.largest(differ))


def _batch_matters(courses: Courses) -> bool:
    """Whether a variable that depends on the batch's samples or its size may feed the loss."""
    once = courses.on_own_samples.after[: len(courses.on_ranks)]
    dependent = courses.differing(courses.on_ranks, once)
    dependent += courses.differing(once, courses.on_own_samples_twice().after)
    if courses.edited.intersection(dependent):
        return True
    trials, start = courses.trials(courses.early_step, courses.early_step.passes), courses.start
    counters = [name for name in courses.names if is_counter(once[-1].get(name))]
    in_the_baseline = courses.to_the_end * courses.reference.case.layout.dp_size
    late = only(disturbed(start, once[-1], dependent, in_the_baseline), dependent)
    states = once[0], extrapolated(start, once[-1], counters, courses.to_the_end)
    return bool(courses.group.largest(any(trials.may_differ(s, s | late) for s in states)))


def _judge(courses: Courses, findings: Findings) -> None:
    group, recording = courses.group, courses.recording
    differing = courses.beyond_noise()
    findings.may_act_later = findings.may_act_later.intersection(differing)
    effect = _effect(courses, differing) if differing else None
    name = group.first(effect.name if effect else None)
    if not name:
        findings.own_weights = courses.edited.intersection(differing)
        agreeing = set(courses.names).difference(differing)
        alone = courses.differing(courses.on_ranks, courses.on_own_samples.after)
        recording.state_follows_ranks = bool(agreeing.intersection(alone))
        return
    if recording.starts_with_disagreement and name not in recording.disagreeing:
        findings.add(Finding.not_verified("state not followed", _STARTED_TOO_LATE, name=name))
        return
    if group.largest(name in courses.reference.state.weight_attributes - recording.moved):
        findings.add(Finding.not_verified("state not followed", _ON_A_SHARDED_WEIGHT, name=name))
        return
    if not any(map(courses.is_trained, differing)) and per_rank.knows_the_ranks(courses, effect):
        state_of_loss = per_rank.state_that_explains_the_loss(courses, differing)
        if state_of_loss == "one process's":
            per_rank.replay_from_one_process(courses, differing)
            return
        if state_of_loss is None:
            findings.add(Finding.not_verified("state of one rank", _MAY_MAKE_UP, name=name))
            return
    findings.add(_fault(courses, name))


def _effect(courses: Courses, differing: list[str]) -> Effect | None:
    # On the samples of the last step, as a memory bank holds only those that it has seen.
    last, expected = len(courses.on_ranks) - 1, courses.in_one_process.after
    step = courses.steps[last]
    passes = joining.with_batches(courses.reference, courses.whole_passes(step))
    assert passes
    trials = courses.trials(step, passes)
    for name in filter(courses.is_trained, differing):
        return Effect(name, expected[last])
    # A weight may have been annealed to its end by the last step.
    for index in [last, *range(0, last, 1 + last // _MOST_EARLIER_STEPS)]:
        own = expected[index] | only(courses.on_ranks[index], differing)
        to_the_end = courses.to_the_end if index == last else 1
        effect = find_effect(trials, courses.start, expected[index], own, courses.names, to_the_end)
        if effect:
            return effect
    return None


def _fault(courses: Courses, name: str) -> Finding | None:
    """None on a rank whose own value is right."""
    follows_own = name not in courses.differing(courses.on_ranks, courses.on_own_samples.after)
    cause = _OWN_SAMPLES if name in courses.following_one_rank or follows_own else None
    index = courses.first_difference(name)
    if index is None:
        return None
    own, expected = courses.on_ranks[index], courses.in_one_process.after[index]
    numbers = [*values.tensors(own.get(name)), *values.tensors(expected.get(name))]
    figures: dict[str, float | str] = {"name": name, "step": courses.steps[index].number}
    if len(numbers) == 2 and all(number.numel() == 1 for number in numbers):
        figures |= {"value": float(numbers[0]), "expected": float(numbers[1])}
        how = "is {value:.6g}, where one process on the same global batches has {expected:.6g}"
    elif name in courses.recording.disagreeing:
        how = "differs between the ranks, and from one process's on the same global batches"
    else:
        how = "differs from one process's on the same global batches"
    subject = "the forward pass edits {name}" if name in courses.edited else "{name} feeds the loss"
    template = f"{subject}, and after step {{step}} it {how}."
    return Finding.wrong("state differs", template, **figures).because(cause)
