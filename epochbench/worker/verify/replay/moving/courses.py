"""How the state moved on the ranks, and how it moves in one process on one batch or another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from epochbench.worker.verify.replay import joining
from epochbench.worker.verify.replay.moving.one_process import Course, Distance, OneProcess
from epochbench.worker.verify.replay.moving.other_values import is_filling
from epochbench.worker.verify.replay.moving.trials import Trials
from epochbench.worker.verify.replay.recording import Pass, Recording, Step
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables, generators_in, only, values

_TIMES_NOISE = 5
_MOST_REPEATS = 6  # a few repeats of a single number may lie close together by chance


class Courses:
    """All ranks ask together. Each course is followed only when it is first needed."""

    def __init__(self, reference: Reference, recording: Recording, *, is_approximate: bool) -> None:
        self.reference, self.recording, self.group = reference, recording, reference.group
        self.steps = recording.steps_with_state()
        self.edited = recording.first_pass.edited_weights
        self.start = reference.start
        if recording.has_lead_in:
            self.start = self.start | only(self.steps[0].state, recording.moved)
        # An approximate strategy's ranks may have other weights after the first step.
        compared = recording.scheduled_steps()[: 1 if is_approximate else None]
        pairs = zip(compared, self.steps[1:], strict=False)
        self.on_ranks = [following.state | step.edited for step, following in pairs]
        self.steps_taken = self.steps[len(self.on_ranks) - 1].number - self.steps[0].number + 1
        # No counter is tried beyond the run's end, where the workload might save a file or exit.
        steps_left = reference.case.all_steps(reference.data.samples) - self.steps[0].number + 1
        self.to_the_end = max(1, steps_left / self.steps_taken)
        self.early_step = self.steps[min(1, len(self.on_ranks) - 1)]
        known = reference.state.names - generators_in(reference.state.copy()).keys()
        # An engine may also lose what one process keeps.
        moved = (recording.moved | reference.moved()) - recording.caches
        self.names = self._of_any_rank(recording.only_variables or [*(known & moved), *self.edited])
        self._one_process = OneProcess(reference, recording, self.start)
        self._distance = Distance(reference, self.start)
        self._whole_passes: dict[int, list[Pass]] = {}

    @cached_property
    def in_one_process(self) -> Course:
        return self._one_process.follow(self.steps, self.whole_passes)

    @cached_property
    def on_own_samples(self) -> Course:
        return self._one_process.follow(self.steps, self._own_passes)

    def on_own_samples_twice(self) -> Course:
        def twice(step: Step) -> list[Pass]:
            passes = self._own_passes(step)
            return [replace(part, indices=part.indices.repeat(2), batch=None) for part in passes]

        return self._one_process.follow(self.steps, twice)

    def differing(
        self,
        own: Sequence[Variables],
        expected: Sequence[Variables],
        among: Iterable[str] | None = None,
    ) -> list[str]:
        """On any rank. By default, among the variables that moved."""
        names = self.names if among is None else among
        return self._of_any_rank(n for n in names if self._distance.differs(n, own, expected))

    def filling(self) -> list[str]:
        """Histories and tables of counts, which may act only once they are full."""
        early, last = self.on_ranks[0], self.on_ranks[-1]  # a cache is made in the first pass
        return self._of_any_rank(n for n in self.names if is_filling(early.get(n), last.get(n)))

    def beyond_noise(self) -> list[str]:
        """What differs from one process's by more than dropout or rounding can explain."""
        expected, disagreeing = self.in_one_process.after, self.recording.disagreeing
        # An optimizer moves these, and here one process takes no step of it.
        stepped = self._of_any_rank(self.reference.state.outside_weights - disagreeing)
        differing = [
            name for name in self.differing(self.on_ranks, expected) if name not in stepped
        ]
        certain = [n for n in differing if n in disagreeing or n in self.following_one_rank]
        doubtful = [name for name in differing if name not in certain]
        gaps = {name: self._distance.between(name, self.on_ranks, expected) for name in doubtful}
        for repeat in range(1, _MOST_REPEATS + 1):
            if not doubtful:
                break
            again = self._one_process.follow(self.steps, self.whole_passes, repeat).after
            again = again[: len(self.on_ranks)]
            noise = {name: self._distance.between(name, again, expected) for name in doubtful}
            doubtful = self._of_any_rank(n for n in doubtful if gaps[n] > _TIMES_NOISE * noise[n])
            if not self.group.largest(any(noise[name] for name in doubtful)):
                break
        return certain + doubtful

    @cached_property
    def following_one_rank(self) -> list[str]:
        """What depends on the samples, and rank 0's alone explain. DDP's broadcast hides that."""
        own = self.on_own_samples.after
        explained = [n for n in self.names if not self._distance.differs(n, self.on_ranks, own)]
        explained = self.group.from_rank_zero(explained, list[str])
        digests = [values.digest([state.get(name) for state in own]) for name in explained]
        by_name = zip(*self.group.gather(digests, list[int]), strict=True)
        return [name for name, all_ in zip(explained, by_name, strict=True) if len(set(all_)) > 1]

    def first_difference(self, name: str) -> int | None:
        """The index of the step after which this rank's value is first not one process's."""
        expected = self.in_one_process.after
        for index in range(len(self.on_ranks)):
            if self._distance.differs(name, self.on_ranks[: index + 1], expected):
                return index
        return None

    def whole_passes(self, step: Step) -> list[Pass]:
        if step.number not in self._whole_passes:
            self._whole_passes[step.number] = joining.whole_passes(self.reference, step)
        return self._whole_passes[step.number]

    def trials(self, step: Step, passes: list[Pass]) -> Trials:
        self.reference.load(self.recording.weights_before(step))
        return Trials(self.reference, step, passes, self.edited)

    def is_trained(self, name: str) -> bool:
        return name in self.edited and self.reference.weights[name].requires_grad

    def _own_passes(self, step: Step) -> list[Pass]:
        """With rank 0's seeds, so that only the samples part the ranks."""
        seeds = self.group.from_rank_zero([part.seed for part in step.passes], list[int])
        return [replace(part, seed=seed) for part, seed in zip(step.passes, seeds, strict=True)]

    def _of_any_rank(self, names: Iterable[str]) -> list[str]:
        by_rank = self.group.gather(sorted(names), list[str])
        return list(dict.fromkeys(name for own in by_rank for name in own))
