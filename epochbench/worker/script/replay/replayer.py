"""Runs the trials: gives the script at 1x1 the recorded weights and draws, and reads its gradients.

The `Feed` gives it the batches. Where those do not lead to the recorded inputs, as without a
DataLoader, the inputs of its models and the targets of its loss are replaced too.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from epochbench.accelerator.torch_private import BatchNorm, local, set_loss_scale
from epochbench.errors import InputError
from epochbench.worker.script import named_weights, tape
from epochbench.worker.script.checks.weights import excerpts
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Clip, Reading
from epochbench.worker.script.replay.as_ranks import AsRanks
from epochbench.worker.script.replay.feed import Fed, Feed
from epochbench.worker.script.replay.recorder import epoch_of
from epochbench.worker.script.replay.recording import Gradients, Pass, Recording, Round
from epochbench.worker.script.replay.rounds import Rounds
from epochbench.worker.script.replay.trials import MIDDLE, Trial, Trials
from epochbench.worker.script.tape import Player, Tree
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify import tolerance

_EDIT_TOLERANCE = 0.1  # of what a script changes a weight by, between two updates


class CannotReplayError(InputError):
    """The message says why, as a part of a sentence."""


@dataclass
class Outcome:
    """Of one trial."""

    trial: Trial
    is_at_its_step: bool
    parts: int  # see `Trial.ranks_by_part`
    is_in_its_epoch: bool = True
    is_exact: bool = True  # all is known to have been as on the ranks
    has_split: bool = False  # draws or a batch norm, by rows
    is_void: bool = False
    loss: float = 0
    replaced: list[str] = field(default_factory=list)  # digests of the script's own inputs
    is_fed: bool = False
    changed_buffers: list[str] = field(default_factory=list)
    edited_otherwise: str | None = None  # a weight that the script itself changed
    readings: dict[int, Reading] = field(default_factory=dict)  # by the index of the `Gradients`
    clipped_alike: bool = True  # the clipping was given gradients of the recorded norms


class Replayer(Rounds):
    def __init__(
        self,
        watcher: Watcher,
        recordings: list[Recording],
        trials: Trials,
        player: Player,
        feed: Feed,
    ) -> None:
        super().__init__(watcher)
        self.outcomes: list[Outcome] = []
        self._recordings = recordings
        self._trials = trials
        self._player = player
        self._feed = feed
        self._parts = 1
        self._outcome: Outcome | None = None
        self._as_ranks = AsRanks(watcher)
        self._splitting = ExitStack()
        self._recorded: list[Pass] = []  # this pass, on each rank that it stands for
        self._own_buffers: dict[str, Tensor] = {}  # after the whole batch, where they differ

    @property
    def _round(self) -> Round:
        assert self._outcome
        return self._recordings[0].rounds[self._outcome.trial.step]

    @property
    def _last_ranks_round(self) -> Round:
        assert self._outcome
        return self._recordings[-1].rounds[self._outcome.trial.step]

    def close(self) -> None:
        self._splitting.close()
        super().close()

    def end_round(self) -> None:
        self._splitting.close()
        if self._outcome:
            self.outcomes.append(self._outcome)
        elif self._recordings[0].passes_in_second_round:
            parts = self.passes // self._recordings[0].passes_in_second_round
            self._parts = parts if parts and len(self._recordings) % parts == 0 else 1
        self._outcome = None

    def begin_round(self) -> None:
        trial = self._trials.at(self.round)
        if not trial or trial.step not in self._recordings[0].rounds:
            return
        self._outcome = Outcome(trial, trial.step == self.round, self._parts)
        self._rescaled: set[int] = set()
        self._read: list[int] = []
        self._set_weights(self._round.weights)
        self._excerpts = excerpts(self.watcher)
        self._set_buffers(self._round.buffers, self._last_ranks_round.buffers)
        if trial.rank is None and self._parts < len(self._recordings):
            passes = (p for r in self._recordings for p in r.rounds[trial.step].passes)
            running = self._as_ranks.running(
                splits_draws=any(p.first_draws != p.last_draws for p in passes),
                splits_batch_norm=not self._recordings[0].has_sync_batch_norm,
            )
            self._splitting.enter_context(running)

    def _set_weights(self, recorded: dict[str, Tree]) -> None:
        watcher = self.watcher
        own = dict(watcher.names.weights)
        for update in watcher.updates.values():
            own |= {watcher.names[id(weight)]: weight for weight in update.weights}
        for name in own.keys() & recorded.keys():
            if list(getattr(own[name], "ds_shape", own[name].shape)) != recorded[name]["shape"]:
                raise CannotReplayError(f"{name} has another shape at 1x1")
            named_weights.write(own[name], self._player.get(recorded[name]))
            watcher.heartbeat.tick()

    def before_first_model(self) -> None:
        if self._outcome:
            self._set_buffers(self._round.later_buffers, self._last_ranks_round.later_buffers)

    def _set_buffers(self, recorded: dict[str, Tree], others: dict[str, Tree]) -> None:
        """To rank 0's, which are those that DDP would give all ranks."""
        assert self._outcome
        trial = self._outcome.trial
        follows_whole = self.round == MIDDLE and trial.rank is None and self._parts == 1
        for name, module, buffer in self.watcher.names.buffers():
            value = self._player.get(recorded.get(name))
            if value is None:
                continue
            if follows_whole and not isinstance(module, BatchNorm) and not _is_close(buffer, value):
                self._own_buffers[name] = buffer.clone()
            if trial.changes_buffers:
                other = self._player.get(others.get(name))
                if other is None or _is_close(other, value):
                    other = self._own_buffers.get(name, value)
                if other.shape == value.shape and not _is_close(other, value):
                    value = other
                    self._outcome.changed_buffers.append(name)
            if buffer.shape == value.shape:
                buffer.data = value.to(buffer)

    def begin_pass(self) -> None:
        self._recorded, self._is_replacing, self._is_in_order = [], False, True
        if not self._outcome or not self._round.passes:
            return
        trial, count = self._outcome.trial, len(self._round.passes)
        part, index = divmod(self.passes, count)
        self._ranks = trial.ranks_by_part(len(self._recordings), self._parts)[part % self._parts]
        rounds = [self._recordings[rank].rounds[trial.step] for rank in self._ranks]
        if any(len(recorded.passes) != count for recorded in rounds):
            self._outcome.is_void = True
            return
        self._recorded = [recorded.passes[index] for recorded in rounds]
        sizes = [_samples_in(recorded, index) for recorded in rounds]
        draws = [self._player.get(recorded.first_draws) for recorded in self._recorded]
        self._as_ranks.begin_pass(sizes, draws)
        draws[0].restore(self.watcher.accelerator)

    def before_call(self, inputs: list[Tensor]) -> None:
        outcome = self._outcome
        if not outcome or not self._recorded:
            return
        if any(len(recorded.calls) <= self.calls for recorded in self._recorded):
            outcome.is_exact = False
            return
        calls = [recorded.calls[self.calls] for recorded in self._recorded]
        self._as_ranks.draws = [self._player.get(call.draws) for call in calls]
        self._as_ranks.draws[0].restore(self.watcher.accelerator)
        fed = self._feed.quality(self.round)
        outcome.is_fed = fed > Fed.NOT
        outcome.is_exact &= fed == Fed.EXACTLY
        if any(len(call.inputs) != len(inputs) for call in calls):
            outcome.is_exact &= len(calls) > 1
            self._is_in_order = False
            return
        for index, own in enumerate(inputs):
            recorded = self._joined([call.inputs[index] for call in calls], own)
            if recorded is not None and _is_close(own, recorded):
                continue
            if len(calls) == 1 or not outcome.is_fed:
                self._is_replacing = True
                self._replace(own, recorded)
                continue
            self._is_in_order = False
            if recorded is not None and _has_other_rows(own, recorded):  # as mixup makes
                outcome.is_exact = False

    def meet_target(self, target: Tensor) -> None:
        outcome = self._outcome
        if not outcome or not self._recorded or self._round.shares_tensors:
            return
        if self._is_replacing and all(self.targets < len(p.targets) for p in self._recorded):
            recorded = self._joined([p.targets[self.targets] for p in self._recorded], target)
            rows = sum(map(_rows_in, self._recorded))
            is_per_sample = recorded is not None and rows and len(recorded) % rows == 0
            if recorded is not None and is_per_sample and not _is_close(target, recorded):
                self._replace(target, recorded)

    def _joined(self, trees: list[Tree], own: Tensor) -> Tensor | None:
        """Along the second dimension if that gives `own`'s shape, as where time comes first."""
        shapes = [tree["shape"] for tree in trees]
        if own.ndim > 1 and all(len(shape) > 1 and shape[0] == len(own) for shape in shapes):
            dimension = int(sum(shape[1] for shape in shapes) == own.shape[1])
        else:
            dimension = 0
        if len({(*shape[:dimension], *shape[dimension + 1 :]) for shape in shapes}) > 1:
            return None
        return torch.cat([self._player.get(tree) for tree in trees], dimension)

    def _replace(self, own: Tensor, recorded: Tensor | None) -> None:
        assert self._outcome
        self._outcome.is_exact = False
        self._outcome.replaced.append(tape.digest(own))
        if recorded is not None and recorded.ndim == own.ndim:
            own.data = recorded.to(own)  # so that the script's other uses of it follow

    def before_scaling(self, scaler: Any) -> None:
        if self._outcome and self._round.loss_scale:
            set_loss_scale(scaler, self._round.loss_scale)

    def before_backward(self, loss: Tensor) -> None:
        outcome = self._outcome
        if not outcome or not self._recorded:
            return
        outcome.loss += float(loss.sum())
        outcome.is_in_its_epoch = epoch_of(self.watcher) == self._round.epoch
        outcome.is_exact &= self._feed.quality(self.round) == Fed.EXACTLY
        if len(self._recorded) > 1:
            ends = [self._player.get(recorded.last_draws) for recorded in self._recorded]
            outcome.is_exact &= all(map(Draws.is_at, self._as_ranks.draws, ends))

    def after_backward(self) -> None:
        as_ranks = self._as_ranks
        if self._outcome and len(self._recorded) > 1:
            self._outcome.has_split |= as_ranks.has_split
            self._outcome.is_exact &= as_ranks.is_exact
            self._outcome.is_exact &= self._is_in_order or not as_ranks.has_split
        super().after_backward()

    def update_skipped(self) -> None:
        if self._outcome:
            self._outcome.is_void = True
        super().update_skipped()

    @contextmanager
    def clipping(self, clip: Clip) -> Iterator[None]:
        """Gives each gradient its recorded norm, so that the clipping must leave the same too."""
        if self._outcome:
            norm = clip.given_norm
            is_by_norm = clip.is_by_norm and (norm is None or _is_norm_of(clip.weights, norm))
            is_rescaled = is_by_norm and self._rescale(clip.weights)
            self._outcome.clipped_alike &= is_rescaled
            if is_rescaled and norm is not None:
                local(norm).fill_(_total_norm(clip.weights))
        yield

    def _rescale(self, weights: list[Tensor]) -> bool:
        norms: dict[str, float] = {}
        for index, gradients in enumerate(self._round.gradients):
            if gradients.clipped_from and index not in self._read:
                recorded = self._player.get(gradients.clipped_from).tolist()
                norms = dict(zip(gradients.names, recorded, strict=True)) | norms
        pairs = []
        for weight in (weight for weight in weights if id(weight) not in self._rescaled):
            wanted = norms.get(self.watcher.names.get(id(weight), ""))
            own = _total_norm([weight])
            if (own and wanted is None) or (wanted and not own):
                return False
            if own and wanted is not None:
                pairs.append((weight, wanted / own))
        for weight, factor in pairs:
            assert weight.grad is not None
            local(weight.grad).mul_(factor)
            self._rescaled.add(id(weight))
        return True

    def _compare_edits(self) -> None:
        outcome = self._outcome
        if not outcome or self._read or not outcome.is_at_its_step:
            return
        for name, own in excerpts(self.watcher).items():
            if name in self._round.excerpts and name in self._excerpts:
                recorded, start = self._player.get(self._round.excerpts[name]), self._excerpts[name]
                edit = max((own - start).norm(), (recorded - start).norm())
                rounding = tolerance.epsilon(self.watcher.names.weights[name].dtype) * own.norm()
                if (own - recorded).norm() > _EDIT_TOLERANCE * edit + 4 * rounding:
                    outcome.edited_otherwise = name

    def read_update(self, reading: Reading) -> None:
        self._compare_edits()
        index = self._next_gradients()
        if self._outcome and index is not None:
            gradients = self._round.gradients[index]
            if sorted(gradients.names) != sorted(reading.own.names):
                name = min(set(gradients.names) ^ set(reading.own.names))
                raise CannotReplayError(f"its optimizer holds {name} at only one of the two sizes")
            if gradients.passes and self.passes % gradients.passes == 0:
                self._outcome.readings[index] = reading

    def after_update(self, optimizer: Any) -> None:
        index = self._next_gradients()
        if index is not None:
            self._read.append(index)
            self._set_weights(self._round.gradients[index].weights_after)
        super().after_update(optimizer)

    def _next_gradients(self) -> int | None:
        """The recorded update that the current one stands for."""
        recorded: list[Gradients] = self._round.gradients if self._outcome else []
        number = self.watcher.current_update.number
        own = (index for index, each in enumerate(recorded) if each.optimizer == number)
        return next((index for index in own if index not in self._read), None)


def _total_norm(weights: list[Tensor]) -> float:
    gradients = (local(weight.grad) for weight in weights if weight.grad is not None)
    return math.hypot(*(float(gradient.to_dense().abs().float().norm()) for gradient in gradients))


def _is_norm_of(weights: list[Tensor], norm: Tensor) -> bool:
    return math.isclose(float(local(norm)), _total_norm(weights), rel_tol=0.01)


def _samples_in(recorded: Round, index: int) -> int:
    if len(recorded.batches) == len(recorded.passes) and recorded.batches[index].size:
        return recorded.batches[index].size or 0
    return _rows_in(recorded.passes[index])


def _rows_in(recorded: Pass) -> int:
    return next((int(tree["shape"][0]) for call in recorded.calls for tree in call.inputs), 0)


def _is_close(own: Tensor, recorded: Tensor) -> bool:
    if own.shape != recorded.shape:
        return False
    rounding = max(1e-5, *(2 * tolerance.epsilon(tensor.dtype) for tensor in (own, recorded)))
    recorded = recorded.to(own)
    if not own.is_floating_point():
        return own.equal(recorded)
    own, recorded = (tensor.float().nan_to_num(0, 0, 0) for tensor in (own, recorded))
    return bool((own - recorded).norm() <= rounding * recorded.norm())


def _has_other_rows(own: Tensor, recorded: Tensor) -> bool:
    if own.shape != recorded.shape or not own.is_floating_point():
        return False
    sums = (tensor.reshape(len(own), -1).abs().sum(1).sort().values for tensor in (own, recorded))
    return not _is_close(*sums)
