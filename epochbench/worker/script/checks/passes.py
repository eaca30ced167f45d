"""Judges what a script does with its backward passes, and in which mode it makes them."""

from collections.abc import Iterator

from torch import Tensor, nn

from epochbench.accelerator.torch_private import BatchNorm
from epochbench.results.findings import Finding, prefix
from epochbench.worker.events import Listener
from epochbench.worker.script.gradients import Backward, GradientReader
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify.gradients import NOT_ZEROED


def kept_share(passes: list[Backward]) -> float:
    """Of the batches. A pass that is thrown away and made again, as for an attack, loses none."""
    passes = [backward for backward in passes if backward.was_zeroed or backward.was_applied]
    lost = sum(1 for _ in _thrown_away(passes))
    return 1 - lost / len(passes) if lost else 1


def _thrown_away(passes: list[Backward]) -> Iterator[Backward]:
    batch: list[Backward] = []
    for backward in passes:
        if backward.has_new_batch:
            if batch and all(part.was_zeroed and not part.was_applied for part in batch):
                yield from batch
            batch = []
        batch.append(backward)


def fault(reader: GradientReader) -> Finding | None:
    if reader.left_over:
        template = "{name} is updated with the gradient of the step before too."
        finding = Finding.wrong("gradients left over", template, name=reader.left_over[0])
        return finding.because(NOT_ZEROED)
    thrown = next(_thrown_away(reader.passes), None)
    if not thrown:
        return None
    return Finding.wrong(
        "passes thrown away",
        "the gradients of {share:.0%} of its batches are zeroed before any update, so those "
        "samples are not trained on. Call zero_grad() straight after step().",
        share=1 - kept_share(reader.passes),
    ).at(thrown.line)


def remarks(reader: GradientReader) -> Iterator[str]:
    if reader.clips_scaled:
        yield (
            "it clips its gradients while they are still scaled, so they end far below the limit. "
            "Call scaler.unscale_(optimizer) first"
        )
    passes = reader.passes
    early = next((part for part in passes if part.was_reduced_early and part.was_applied), None)
    if not early:
        return
    advice = "Put all parts but the last under model.no_sync()"
    if early.is_under_no_sync:
        advice = "Its no_sync() must hold the forward pass too"
    yield f"{prefix(early.line)}gradients are all-reduced after every part of a step. {advice}"


class Modes(Listener):
    """Finds a model that trains in eval mode, where that matters. It listens on untimed steps."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._in_eval: dict[int, set[nn.Module]] = {}  # by step, in all of its passes

    def before_backward(self, loss: Tensor) -> None:
        watcher = self._watcher
        held = {id(weight) for update in watcher.updates.values() for weight in update.held}
        models = {
            model
            for model in watcher.entries
            if _is_in_eval(model) and not held.isdisjoint(map(id, model.parameters()))
        }
        self._in_eval[watcher.steps] = self._in_eval.get(watcher.steps, models) & models

    def judge(self) -> tuple[Finding | None, list[str]]:
        """A finding, and remarks. All ranks call this together."""
        by_rank = self._watcher.group.gather(any(self._in_eval.values()), bool)
        if not any(by_rank):
            return None, []
        advice = "Call model.train() after each evaluation"
        if all(by_rank):
            remark = "it trains in eval mode, so its dropout is off and its batch norm is frozen"
            return None, [f"{remark}. {advice}"]
        template = f"rank {{rank}} trains in eval mode, and rank {{other}} does not. {advice}."
        ranks = {"rank": by_rank.index(True), "other": by_rank.index(False)}
        return Finding.wrong("modes differ", template, **ranks), []


def _is_in_eval(model: nn.Module) -> bool:
    """A backbone that is kept in eval mode, in a model that trains, is a choice."""
    modules = list(model.modules())
    return not any(module.training for module in modules) and any(map(_depends_on_mode, modules))


def _depends_on_mode(module: nn.Module) -> bool:
    rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
    return isinstance(module, BatchNorm) or (isinstance(rate, float) and rate > 0)
