"""Puts the recorded batches in the place of those that the script's loaders give at 1x1."""

from contextlib import suppress
from enum import IntEnum
from typing import Any

from epochbench.worker.script import tape
from epochbench.worker.script.events import Fetch, ScriptListener
from epochbench.worker.script.replay.recording import Batch, Recording
from epochbench.worker.script.replay.trials import Trial, Trials
from epochbench.worker.script.tape import Player, UnjoinableError
from epochbench.worker.script.watcher import Watcher


class Fed(IntEnum):
    """How well a step's batches stand for the recorded ones."""

    NOT = 0
    ROUGHLY = 1  # they were joined along a dimension that may not be the batch's
    EXACTLY = 2


class Feed(ScriptListener):
    def __init__(
        self, watcher: Watcher, recordings: list[Recording], trials: Trials, player: Player
    ) -> None:
        self._watcher = watcher
        self._recordings = recordings
        self._trials = trials
        self._player = player
        self._fed: dict[int, list[Fed]] = {}  # by step
        self._per_step = 0  # batches, at 1x1
        self._position = 0  # of the next batch, from the first of the coming step
        self._attempts = 1

    def quality(self, step: int) -> Fed:
        fed = self._fed.get(step, [])
        return min(fed) if fed and len(fed) == self._per_step else Fed.NOT

    def update_skipped(self) -> None:
        self._attempts += 1
        self._position -= self._per_step
        self._fed[self._watcher.steps + 1] = [Fed.NOT]

    def after_step(self) -> None:
        loaders, first = self._watcher.loaders, self._recordings[0]
        ahead = 0 if loaders.main and loaders.main.is_exhausted else first.batches_ahead
        if self._watcher.steps == 1 and first.batches_per_step:
            self._per_step = max(0, loaders.fetched - ahead) // self._attempts
        self._position = ahead

    def loader_gave(self, fetch: Fetch) -> None:
        if not (fetch.loader.trains and self._per_step):
            return
        steps_ahead, position = divmod(max(0, self._position), self._per_step)
        step = self._watcher.steps + 1 + steps_ahead
        self._position += 1
        trial = self._trials.at(step)
        if trial:
            batches = self._batches_for(trial, position)
            self._fed.setdefault(step, []).append(self._replace(fetch, batches))

    def _batches_for(self, trial: Trial, position: int) -> list[Batch]:
        ranks, recorded_per_step = len(self._recordings), self._recordings[0].batches_per_step
        parts, rest = divmod(self._per_step, recorded_per_step)
        if rest or (trial.rank is None and ranks % parts):
            return []
        part, index = divmod(position, recorded_per_step)
        owners = trial.ranks_by_part(ranks, parts)[part]
        by_rank = [self._recordings[rank].rounds[trial.step].batches for rank in owners]
        is_whole = all(len(batches) == recorded_per_step for batches in by_rank)
        return [batches[index] for batches in by_rank] if is_whole else []

    def _replace(self, fetch: Fetch, batches: list[Batch]) -> Fed:
        if not batches:
            return Fed.NOT
        if len(batches) == 1:
            fetch.batch = self._player.get(batches[0].tree)
            return Fed.EXACTLY
        collate = fetch.loader.parts.collate_fn
        if all(self._collates_alike(batch, collate) for batch in batches):
            fetch.batch = collate([x for batch in batches for x in self._player.get(batch.samples)])
            return Fed.EXACTLY
        sizes = [batch.size or _rows(batch.tree) for batch in batches]
        with suppress(UnjoinableError, LookupError, TypeError):
            fetch.batch = self._player.join([batch.tree for batch in batches], sizes)
            return Fed.EXACTLY if all(batch.size for batch in batches) else Fed.ROUGHLY
        return Fed.NOT

    def _collates_alike(self, batch: Batch, collate: Any) -> bool:
        """Not if it masks at random, or needs more of a sample than a tape can hold."""
        with suppress(Exception):
            if batch.samples:
                again = collate(self._player.get(batch.samples))
                return tape.digest(again) == tape.digest_of_tree(batch.tree)
        return False


def deal_out(recordings: list[Recording]) -> None:
    """Of a stream, Accelerate has rank 0 fetch a batch for each rank in turn."""
    first, ranks = recordings[0], len(recordings)
    if first.batches_per_step % ranks or any(r.batches_per_step for r in recordings[1:]):
        return
    for step, recorded in first.rounds.items():
        batches = recorded.batches
        for rank, recording in enumerate(recordings):
            recording.rounds[step].batches = batches[rank::ranks]
    first.batches_per_step //= ranks
    first.batches_ahead //= ranks


def _rows(tree: tape.Tree) -> int:
    if not isinstance(tree, dict):
        return 0
    if tree.get("shape"):
        return int(tree["shape"][0])
    parts = *tree.get("items", ()), *tree.get("fields", {}).values()
    return next(filter(None, map(_rows, parts)), 0)
