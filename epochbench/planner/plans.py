"""A case's estimate as a plan: its speed, its time and its cost."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from epochbench import locations, tasks
from epochbench.plan import cards, speed
from epochbench.plan.case import Case
from epochbench.plan.source import Source
from epochbench.report.analysis.prices import Price

Interval = tuple[float, float]

_FEWEST_STEPS = 5  # in an epoch, for a run to measure a plan


class Rate(NamedTuple):
    samples_per_second: float
    interval: Interval  # factors on it, for 80% of runs
    method: str
    is_from_saved_run: bool = False


def published_rate(case: Case, estimate: tasks.Estimate, hardware: str) -> Rate | None:
    """None for a device with no published figures."""
    card = cards.named(hardware)
    if not card:
        return None
    gaps = {
        f"on the {card.name}": not card.has_published_runs,
        f"in {case.number_format}": case.number_format not in ("bf16", "fp16"),
        "of anything but language models": estimate.tokens_per_sample is None,
        "with offloading": estimate.load.offloaded_bytes > 0,
        "that split the model or the sequence": bool(case.axis_titles),
    }
    method = f"arithmetic on the {card.name}'s published figures, fitted to runs of a tuned stack"
    gap = next((gap for gap, applies in gaps.items() if applies), None)
    if gap:
        method += f". There are no published runs {gap}, so the interval is wider"
    interval = speed.WIDE_INTERVAL if gap else speed.INTERVAL
    return Rate(case.global_batch / estimate.step_seconds, interval, method)


@dataclass(frozen=True)
class Plan:
    case: Case
    hardware: str
    estimate: tasks.Estimate
    rate: Rate | None
    tokens: int | None  # to train on. None: the workload's own epochs
    price: Price | None

    @property
    def samples_per_second(self) -> float:
        """Without a `rate`, it only puts plans in order."""
        if self.rate:
            return self.rate.samples_per_second
        return self.case.global_batch / self.estimate.step_seconds

    @property
    def tokens_per_second(self) -> float | None:
        if not (self.rate and self.estimate.tokens_per_sample):
            return None
        return self.samples_per_second * self.estimate.tokens_per_sample

    @property
    def samples(self) -> float | None:
        """To train on. None for a stream with no end."""
        if self.tokens and self.estimate.tokens_per_sample:
            return self.tokens / self.estimate.tokens_per_sample
        return self.estimate.samples and self.estimate.samples * self.case.epochs

    @property
    def hours(self) -> float | None:
        if not (self.rate and self.samples):
            return None
        return self.samples / self.samples_per_second / 3600

    @property
    def device_hours(self) -> float | None:
        return self.hours and self.hours * self.case.topology.devices

    @property
    def cost(self) -> float | None:
        if not (self.price and self.device_hours):
            return None
        return self.device_hours * self.price.per_device_hour

    def rate_interval(self, rate: float | None) -> Interval | None:
        if rate is None or not self.rate:
            return None
        return rate * self.rate.interval[0], rate * self.rate.interval[1]

    def time_interval(self, amount: float | None) -> Interval | None:
        """For hours, or for anything that grows with them."""
        if amount is None or not self.rate:
            return None
        return amount / self.rate.interval[1], amount / self.rate.interval[0]

    def command(self, typed: Mapping[str, object]) -> str:
        """The run that would measure it. `typed` has the settings as the user wrote them."""
        case = self.case
        values = dict(typed)
        for name, value in values.items():
            if "," in str(value) and name not in ("data", "tokenizer", "deepspeed_config"):
                values[name] = getattr(case, name)
        if not case.deepspeed_config:
            values.pop("deepspeed_config", None)
        values |= {
            "model": _as_typed(case.model),
            "strategy": _as_typed(case.strategy),
            "topology": case.topology,
            "grad_accum": case.grad_accum if case.grad_accum > 1 else None,
            "activation_checkpointing": case.activation_checkpointing,
        }
        has_few_samples = (self.estimate.samples or 0) < _FEWEST_STEPS * case.global_batch
        if case.model.hf_model and case.preset == "standard" and has_few_samples:
            values |= {"preset": "full", "batch": case.batch, "seq_len": case.recipe.seq_len}
        words = ["pytest", "bench"]
        for name, value in values.items():
            if value:
                words.append(f"--{name.replace('_', '-')}")
            if value and value is not True:
                words.append(str(value))
        return shlex.join(words)

    def record(self, typed: Mapping[str, object]) -> dict[str, Any]:
        case, estimate = self.case, self.estimate
        samples_per_second = self.rate.samples_per_second if self.rate else None
        return {
            "id": case.id,
            **case.settings(),
            "seq_len": case.recipe.seq_len,
            "micro_batch": case.micro_batch,
            "hardware": self.hardware,
            "fits": estimate.fits,
            "peak_allocated_bytes": estimate.peak_bytes,
            **{f"{kind}_bytes": size for kind, size in estimate.parts.items()},
            "needed_bytes": estimate.needed_bytes,
            "memory_capacity_bytes": estimate.capacity_bytes,
            "sent_bytes": estimate.sent_bytes,
            "tokens_per_second": self.tokens_per_second,
            "tokens_per_second_interval": self.rate_interval(self.tokens_per_second),
            "samples_per_second": samples_per_second,
            "samples_per_second_interval": self.rate_interval(samples_per_second),
            "hours": self.hours,
            "hours_interval": self.time_interval(self.hours),
            "device_hours": self.device_hours,
            "cost": self.cost,
            "speed_method": f"an estimate, by {self.rate.method}" if self.rate else None,
            "null_reasons": self.null_reasons(),
            "command": self.command(typed),
        }

    def null_reasons(self) -> dict[str, str]:
        no_rate = None
        if not self.rate:
            no_rate = (
                f"there are no published figures for {self.hardware}. Name a card with --hardware, "
                "or name a saved run"
            )
        no_tokens = None if self.estimate.tokens_per_sample else "the workload counts no tokens"
        no_end = None if self.samples else "its stream has no length. Set the workload's `samples`"
        no_price = None if self.price else "give --price"
        reasons = {
            "tokens_per_second": no_rate or no_tokens,
            "hours": no_rate or no_end,
            "cost": no_rate or no_end or no_price,
        }
        return {name: reason for name, reason in reasons.items() if reason}


def _as_typed(source: Source) -> str:
    if source.hf_model:
        return f"hf:{source.hf_model}"
    is_built_in = source.path.parent in (locations.MODELS, locations.STRATEGIES)
    return source.name if is_built_in else str(source.path)
