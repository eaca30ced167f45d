"""A workload's steps around a checkpoint, with the state that a training loop must save."""

from dataclasses import replace

from epochbench import tasks
from epochbench.accelerator import host_random
from epochbench.engines.checkpoints import LoopState
from epochbench.launch.heartbeat import Stage
from epochbench.results.checkpoints.trace import COMPARED_UPDATES, Sketches, Trace, Update
from epochbench.worker.checkpoints import sketches
from epochbench.worker.data.batches import open_batches, without_workers
from epochbench.worker.rank import Rank
from epochbench.worker.schedule import Schedule, rates_of
from epochbench.worker.script import tape
from epochbench.worker.script.draws import Draws
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.tolerance import Tolerance

_STEPS_BEFORE_SAVING = 3
_MOST_SKIPPED_STEPS = 20  # by the fp16 scaler, which halves its scale each time


class ResumableLoop:
    def __init__(self, rank: Rank, data: tasks.Data, weights_seed: int) -> None:
        """Sets the engine up."""
        self._rank = rank
        self._batches = rank.batches
        dataset = rank.batches.dataset
        if dataset is not None:  # no checkpoint holds the random state of a loader's workers
            workload = without_workers(rank.workload)
            self._batches = open_batches(data, lambda: dataset, workload, rank.accelerator)
        self._steps_per_epoch = rank.case.steps_per_epoch(data.samples)

        model = replace(
            rank, case=rank.case.model_copy(update={"seed": weights_seed})
        ).build_model()
        self._epsilon = Tolerance.of(model, rank.case).rounding
        rank.set_up_for_training(model)
        rank.accelerator.stop_tuning(repeatable=True)
        # A lost schedule shows only while the rate changes, which the workload's own may not do.
        rising = replace(rank.workload, schedule=lambda steps, _: (steps + 1) / (steps + 10))
        self._schedule = Schedule(rank.strategy.optimizer, rising, rank.case.epochs)
        self._steps_done = 0
        self._samples_done = 0

    def state(self) -> LoopState:
        draws = Draws.now(self._rank.accelerator)
        # cuDNN's recurrent layers have a dropout state that cannot be saved. This starts it anew.
        draws.restore(self._rank.accelerator)
        return {"schedule": self._steps_done, "data": self._samples_done, "random": draws.as_text()}

    def restore(self, state: LoopState) -> None:
        """What `state` lacks stays as in a fresh run."""
        self._steps_done = int(state.get("schedule", 0))
        self._samples_done = int(state.get("data", 0))
        if "random" in state:
            Draws.from_text(str(state["random"])).restore(self._rank.accelerator)

    def train_before_saving(self) -> None:
        """Steps that the fp16 scaler skips leave nothing to lose, and so do not count."""
        strategy, updates = self._rank.strategy, 0
        self._rank.heartbeat.enter(Stage.WARMING_UP)
        while updates < _STEPS_BEFORE_SAVING and self._steps_done - updates < _MOST_SKIPPED_STEPS:
            scale = strategy.loss_scaler_state().get("scale", 0)
            self.step()
            has_skipped = strategy.loss_scaler_state().get("scale", 0) < scale
            updates += not self._rank.group.largest(has_skipped)

    def step(self) -> tuple[str, ...]:
        """Returns a digest of each micro-batch's indices."""
        rank = self._rank
        position = self._samples_done // rank.case.global_batch
        epochs_done, step = divmod(position, self._steps_per_epoch)
        indices = rank.sampler.epoch(epochs_done + 1)[step]
        # Augmentations follow the place in the data, so that each loss can be told from the other.
        augmentations = host_random.Fork(self._samples_done + int(indices[0, 0]))
        with augmentations.drawing(), host_random.unseeded_follow_global():
            batches = list(self._batches.read(indices))
        self._schedule.follow(rank.strategy.optimizer, self._steps_done)
        rank.step(rank.weighted(iter(batches)))
        rank.after_step()
        self._steps_done += 1
        self._samples_done += rank.case.global_batch
        rank.heartbeat.finish_step()
        return tuple(map(tape.digest, indices))

    def trace(self) -> Trace:
        """Takes the steps that are compared."""
        rank, strategy = self._rank, self._rank.strategy
        rank.heartbeat.enter(Stage.WARMING_UP)
        names = {id(w): plain_name(name) for name, w in strategy.objective.named_parameters()}
        optimizer_state = sketches.of_optimizer(strategy.optimizer, names)
        buffers, unstored_buffers = sketches.Buffers.of(strategy.objective.network).sketches()
        loss_scaler = sketches.of_scaler(strategy.loss_scaler_state())
        draws = Draws.now(rank.accelerator)

        updates: list[Update] = []
        weights = self._weights()
        for _ in range(COMPARED_UPDATES):
            inputs = self.step()
            update = Update(
                weights_before=weights,
                weights_after=self._weights(),
                optimizer_state={} if updates else optimizer_state,
                rates=tuple(rates_of(strategy.optimizer)),
                inputs=inputs,
            )
            updates.append(update)
            weights = update.weights_after
        return Trace(
            updates=tuple(updates),
            buffers=buffers,
            unstored_buffers=unstored_buffers,
            loss_scaler=loss_scaler,
            random_state=sketches.of_generators(draws),
            drawn_from=sketches.drawn_between(draws, Draws.now(rank.accelerator)),
            epsilon=self._epsilon,
        )

    def _weights(self) -> Sketches:
        self._rank.heartbeat.tick()
        return sketches.of_weights((plain_name(n), w) for n, w in self._rank.strategy.weights())
