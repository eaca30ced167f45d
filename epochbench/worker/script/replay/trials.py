"""Chooses what each step at 1x1 replays.

A trial at its recorded step meets the script in the same state, whatever that counts. So the
trials that are most likely to settle the matter come first, and take those steps.
"""

from typing import NamedTuple

from epochbench.worker.script.replay.recording import RECORDED_STEPS, Recording

FIRST, MIDDLE, LAST = RECORDED_STEPS


class Trial(NamedTuple):
    step: int  # that was recorded
    rank: int | None  # whose share it replays. None is the whole batch
    changes_buffers: bool = False  # to see whether they feed the loss

    def ranks_by_part(self, ranks: int, parts: int) -> list[list[int]]:
        """At 1x1, a step may accumulate `parts` times as many micro-batches as on each rank."""
        if self.rank is not None:
            return [[self.rank]] * parts
        size = ranks // parts
        return [list(range(first, first + size)) for first in range(0, ranks, size)]


class Trials(NamedTuple):
    first: list[Trial]
    in_doubt: list[Trial]  # only if the first leave any

    def at(self, step: int) -> Trial | None:
        trials = [*self.first, *self.in_doubt]
        return trials[step - FIRST] if 0 <= step - FIRST < len(trials) else None


def choose(recordings: list[Recording], *, has_same_batch: bool) -> Trials:
    """The middle step comes twice, to see whether the script depends on more than it is given."""
    last_rank = len(recordings) - 1
    shares = [Trial(FIRST, 0), Trial(MIDDLE, last_rank), Trial(LAST, (last_rank + 1) // 2)]
    wholes = [Trial(step, None) for step in RECORDED_STEPS]
    first, in_doubt = (wholes, shares) if has_same_batch else (shares, wholes)
    rounds = recordings[0].rounds.values()
    if not has_same_batch and any(recorded.shares_tensors for recorded in rounds):
        first, in_doubt = [*shares[:2], wholes[2]], wholes[:2]
    again = [first[1]]
    if any(recorded.buffers for recorded in rounds):
        again.append(first[1]._replace(changes_buffers=True))
    return Trials([*first, *again], in_doubt)
