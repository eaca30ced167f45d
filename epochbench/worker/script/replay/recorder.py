"""Records the warm-up of a script's timed run. It changes nothing of the training."""

import json
import shutil
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from epochbench import text
from epochbench.worker.script import named_weights
from epochbench.worker.script.checks.weights import Start, excerpts
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Fetch, Reading
from epochbench.worker.script.replay.exchanges import Exchanges
from epochbench.worker.script.replay.recording import (
    RECORDED_STEPS,
    Batch,
    Call,
    Gradients,
    Pass,
    Recording,
    Round,
)
from epochbench.worker.script.replay.rounds import Rounds
from epochbench.worker.script.replay.updates import UpdateRecorder
from epochbench.worker.script.tape import Tape, Tree
from epochbench.worker.script.watcher import Watcher

_IGNORED_LABEL = -100  # cross_entropy's default


class Recorder(Rounds):
    def __init__(self, watcher: Watcher, folder: Path, start: Start) -> None:
        super().__init__(watcher)
        self._folder = folder.resolve()  # the script may remove the link that leads there
        self._is_first = watcher.group.rank == 0
        self._start = start
        self._tape = Tape(self._folder / f"rank{watcher.group.rank}.tape")
        self._recording = Recording(first_draws=self._tape.put(Draws.now()))
        self._exchanges = Exchanges(watcher)
        self._patches = ExitStack()
        self._round: Round | None = None
        self._pass = Pass()
        self._batches: list[Batch] = []  # from the second step on
        self._fetched: dict[int, int] = {}  # by the end of each step
        self._exhausted: set[int] = set()  # the steps that ended an epoch
        self._attempts = {1: 1}  # at each step. A loss scaler may skip its update

    @contextmanager
    def steps(self) -> Iterator[None]:
        watcher, switch = self.watcher, self._folder / f"recording{self.watcher.group.rank}"
        updates = UpdateRecorder(watcher, self._tape)
        switch.touch()
        watcher.loaders.recording_switch = switch
        self._seed_hook = register_module_parameter_registration_hook(self._note_seed)
        with self._seed_hook, self._patches, watcher.listening(updates, self):
            yield
        self.close()
        watcher.loaders.recording_switch = None
        switch.unlink()
        self._finish(updates)

    def _note_seed(self, *_: object) -> None:
        self._recording.seed = self._recording.seed or torch.initial_seed() + 1

    def begin_round(self) -> None:
        self._round = None
        if self.round not in RECORDED_STEPS:
            return
        watcher = self.watcher
        if self.round == RECORDED_STEPS.start:
            self._patches.enter_context(self._exchanges.watching())
            self._recording.obstacle = self._why_no_room()
        if self._recording.obstacle:
            return
        held = (weight for update in watcher.updates.values() for weight in update.weights)
        self._round = self._recording.rounds[self.round] = Round(
            weights=self._put_weights([*watcher.names.weights.values(), *held]),
            buffers=self._put_buffers(),
        )
        self._exchanges.forget()

    def _why_no_room(self) -> str | None:
        """All ranks call this together. Others may need the disk too."""
        weights = self.watcher.names.weights.values()
        needed = sum(
            getattr(weight, "ds_numel", weight.numel())
            * weight.element_size()
            * (len(RECORDED_STEPS) if weight.requires_grad else 1)
            for weight in weights
        )
        if self.watcher.group.largest(2 * needed > shutil.disk_usage(self._folder).free):
            return f"its weights need {text.size(needed)}, over half of the room for --results-dir"
        return None

    def end_round(self) -> None:
        if self.round == RECORDED_STEPS.start - 1:
            self._recording.passes_in_second_round = self.passes

    def before_first_model(self) -> None:
        if self._round:
            self._round.later_buffers = self._put_buffers()

    def begin_pass(self) -> None:
        if self._round:
            self._pass = Pass(first_draws=self._put_draws())

    def before_call(self, inputs: list[Tensor]) -> None:
        if self._round:
            call = Call(draws=self._put_draws(), inputs=list(map(self._tape.put, inputs)))
            self._pass.calls.append(call)
            self._count_tokens(inputs)

    def meet_target(self, target: Tensor) -> None:
        if self._round:
            self._pass.targets.append(self._tape.put(target))
            self._count_tokens([target])

    def _count_tokens(self, tensors: list[Tensor]) -> None:
        for labels in (tensor for tensor in tensors if tensor.dtype == torch.int64):
            if (labels == _IGNORED_LABEL).any():
                self._pass.tokens = int((labels != _IGNORED_LABEL).sum())

    def loader_gave(self, fetch: Fetch) -> None:
        if fetch.loader.trains and self.watcher.steps:
            tree, samples = self._tape.put(fetch.batch), json.loads(fetch.samples or "null")
            self._batches.append(Batch(tree=tree, size=fetch.size, samples=samples))
        super().loader_gave(fetch)

    def before_scaling(self, scaler: Any) -> None:
        if self._round:
            self._round.loss_scale = scaler.get_scale()

    def before_backward(self, loss: Tensor) -> None:
        if self._round:
            self._pass.last_draws, self._pass.loss = self._put_draws(), float(loss.sum())
            self._round.passes.append(self._pass)
            self._round.shared_numbers += self._exchanges.numbers
            self._round.shares_tensors |= self._exchanges.has_tensors
            self._round.epoch = epoch_of(self.watcher)

    def after_backward(self) -> None:
        self._exchanges.forget()
        super().after_backward()

    def update_skipped(self) -> None:
        step = self.watcher.steps + 1
        self._attempts[step] = self._attempts.get(step, 1) + 1
        if self._round:
            self._round.passes, self._round.shared_numbers = [], []
        super().update_skipped()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._round and not self._round.excerpts:
            own = excerpts(self.watcher)
            self._round.excerpts = {name: self._tape.put(x) for name, x in own.items()}

    def read_update(self, reading: Reading) -> None:
        if self._round:
            put = self._tape.put
            gradients = Gradients(
                optimizer=self.watcher.current_update.number,
                passes=self.passes,
                names=list(reading.own.names),
                own=put(reading.own.rows),
                reduced=put(reading.reduced.rows),
                applied=put(reading.applied.rows),
                applied_norms=put(reading.applied.sizes),
                clipped_from=put(reading.clipped_from),
                clips_own=reading.clips_own,
            )
            self._round.gradients.append(gradients)

    def after_update(self, optimizer: Optimizer) -> None:
        watcher, update = self.watcher, self.watcher.current_update
        self._exchanges.forget()  # a reduction of gradients by hand is no part of the next loss
        gradients = self._round.gradients if self._round else []
        if len(watcher.updates) > 1 and gradients and gradients[-1].optimizer == update.number:
            gradients[-1].weights_after = self._put_weights(update.weights)
        super().after_update(optimizer)

    def after_step(self) -> None:
        watcher = self.watcher
        if watcher.steps == 1:
            self._fetched_in_first_step = watcher.loaders.fetched
        self._fetched[watcher.steps] = len(self._batches)
        if watcher.loaders.main and watcher.loaders.main.is_exhausted:
            self._exhausted.add(watcher.steps)
        super().after_step()

    def _put_draws(self) -> Tree:
        return self._tape.put(Draws.now(self.watcher.accelerator))

    def _put_buffers(self) -> dict[str, Tree]:
        return {name: self._tape.put(buffer) for name, _, buffer in self.watcher.names.buffers()}

    def _put_weights(self, weights: list[Any]) -> dict[str, Tree]:
        """All ranks call this together. A weight that is not sharded is read on rank 0 alone."""
        trees = {}
        for weight in {id(weight): weight for weight in weights}.values():
            whole = named_weights.read(weight)
            if self._is_first:
                trees[self.watcher.names[id(weight)]] = self._tape.put(whole)
            self.watcher.heartbeat.tick()
        return trees

    def _finish(self, updates: UpdateRecorder) -> None:
        recording, roots = self._recording, self.watcher.roots
        self._assign_batches()
        recording.has_sync_batch_norm = any(
            isinstance(module, nn.SyncBatchNorm) for root in roots for module in root.modules()
        )
        if self._is_first:
            recording.updates = updates.recorded
            recording.start = {name: self._tape.put(x) for name, x in self._start.excerpts.items()}
        recording.obstacle = recording.obstacle or updates.obstacle
        if self._tape.problem:
            recording.obstacle = f"its steps could not be recorded ({self._tape.problem})"
        with suppress(OSError):  # the leader misses the file
            recording.save(self._folder, self.watcher.group.rank)

    def _assign_batches(self) -> None:
        """To the steps that used them. Accelerate, for one, fetches a batch ahead."""
        recording, fetched = self._recording, self._fetched
        per_step = statistics.median_low(
            (fetched[step] - fetched[step - 1]) // self._attempts.get(step, 1)
            for step in range(2, RECORDED_STEPS.stop)
        )
        ahead = max(0, self._fetched_in_first_step - per_step * self._attempts[1])
        recording.batches_per_step, recording.batches_ahead = per_step, ahead
        for step, recorded in recording.rounds.items():
            end = fetched[step] - (0 if step in self._exhausted else ahead)
            recorded.batches = self._batches[max(0, end - per_step) : max(0, end)]


def epoch_of(watcher: Watcher) -> int:
    return len(watcher.loaders.main.sampler_epochs) if watcher.loaders.main else 0
