"""Records steps from later in the run, for state that the first few steps do not show."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace

from epochbench.results.findings import StateChange
from epochbench.worker.verify.replay.recorder import Recorder
from epochbench.worker.verify.replay.recording import Recording, Step

_MOST_KEPT_STEPS = 128


class LateRecorder(Recorder):
    def record_until(self, wanted: Collection[StateChange], most_steps: int) -> Recording:
        """Trains until the state changes in one of these ways, and keeps the last steps only.

        One process starts from the state of the first that is kept, so the ranks must agree in it.
        """
        recording, fewest = self._recording, self._count_steps()
        demands = replace(self._demands, sampled=self._sampled)
        most = _MOST_KEPT_STEPS if self._budget.fits(demands, _MOST_KEPT_STEPS) else fewest
        disagrees = deque[bool]()  # for each step that is kept
        recording.has_lead_in = True
        if self._rank.case.fewer_blocks:  # the other blocks' variables are not there
            wanted = [change for change in wanted if change.name in self._state.names]
        recording.unseen = {change.name for change in wanted}
        with self._recording_steps():
            for number in range(most_steps + 1):
                self._step(self._rank.case.epochs * number / (most_steps + 1), 1)
                found = self._changes(recording.steps[-1:])
                disagrees.append(any(kind == "differs between ranks" for _, kind in found))
                while len(disagrees) > most or (len(disagrees) > fewest and not disagrees[1]):
                    self._forget(-len(disagrees))
                    disagrees.popleft()
                if found.intersection(wanted):
                    recording.unseen = set()
                if number and not recording.unseen:
                    break
            self._training.stop_counting()
        recording.starts_with_disagreement = disagrees[0]
        return recording

    def record_the_end(self, variables: Collection[str], steps: int) -> Recording:
        """Trains as long as the timed run, and keeps the last steps."""
        recording, kept = self._recording, self._count_steps()
        recording.has_lead_in, recording.only_variables = True, variables
        with self._recording_steps():
            for number in range(steps + 1):
                self._step(self._rank.case.epochs * number / (steps + 1), 1)
                if number >= kept:
                    self._forget(-kept - 1)
            self._training.stop_counting()
        return recording

    def _forget(self, index: int) -> None:
        self._recording.steps[index] = Step(self._recording.steps[index].number, [])
