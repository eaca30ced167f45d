"""A job's plans as text, with the answer first."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from epochbench import text
from epochbench.plan import speed
from epochbench.planner.plans import Plan

_WIDTH = 100


def job_of(plan: Plan) -> str:
    """Plans are compared only within one job."""
    case = plan.case
    facts: list[str] = [case.precision]
    if case.recipe.seq_len:
        facts.append(f"sequences of {case.recipe.seq_len:,}")
    elif case.recipe.takes_context:
        facts.append(case.preset)
    if case.lora:
        facts.append(f"LoRA of rank {case.lora}")
    if plan.tokens:
        facts.append(text.count(plan.tokens, "token"))
    elif plan.estimate.samples:
        epochs = text.count(case.epochs, "epoch")
        facts.append(f"{epochs} of {text.count(plan.estimate.samples, 'sample')}")
    return text.plain(f"{case.model.name} on {plan.hardware}: {', '.join(facts)}")


def lines(
    plans: Sequence[Plan], remedies: Sequence[str], typed: Mapping[str, object]
) -> Iterator[str]:
    yield job_of(plans[0])
    yield ""
    fitting = [plan for plan in plans if plan.estimate.fits]
    if fitting:
        yield from _winners(fitting, typed)
    else:
        yield from _nothing_fits(plans, remedies)
    yield ""
    best = _best_of_each_topology(plans)
    cells = [_cells(plan) for plan in best]
    yield f"The best for each topology, of {text.count(len(plans), 'plan')}:"
    yield from text.table(list(cells[0]), [list(row.values()) for row in cells], text_columns=2)
    yield ""


def notes(jobs: Sequence[Sequence[Plan]], typed: Mapping[str, object]) -> Iterator[str]:
    """On the plans that were shown."""
    shown = [plan for plans in jobs for plan in _best_of_each_topology(plans)]
    sentences = []
    for plan in shown:
        if plan.rate:
            sentences.append(f"Speed is an estimate, by {plan.rate.method}.")
        else:
            sentences.append(f"No speed is given, as {plan.null_reasons()['hours']}.")
    rates = [plan.rate for plan in shown if plan.rate and plan.tokens_per_second]
    if any(not rate.is_from_saved_run for rate in rates):
        share = f"{speed.OWN_SHARE:.0%}"
        sentences.append(
            f"It assumes a tuned stack: plain transformers reached {share} of it for Mistral-7B."
        )
    if any(plan.rate and plan.case.topology.nodes > 1 for plan in shown):
        rate = speed.NETWORK_GBIT_PER_DEVICE
        sentences.append(f"It assumes {rate} Gbit/s between nodes for each device.")
    case = shown[0].case
    if case.device == "cuda" and not typed.get("precision"):
        sentences.append("fp32 is the suite's default. --precision bf16-native is much faster.")
    if case.recipe.seq_len and not shown[0].tokens:
        sentences.append("For the time and cost of your own job, give --tokens.")
    yield from textwrap.wrap(text.plain(" ".join(dict.fromkeys(sentences))), _WIDTH)


def _speed_per_device(plan: Plan) -> float:
    return plan.samples_per_second / plan.case.topology.devices


def _fastest(plans: Iterable[Plan]) -> Plan:
    return max(plans, key=lambda plan: plan.samples_per_second)


def _winners(fitting: Sequence[Plan], typed: Mapping[str, object]) -> Iterator[str]:
    cheapest, fastest = max(fitting, key=_speed_per_device), _fastest(fitting)
    winners = {"Cheapest": cheapest, "Fastest": fastest}
    if not fastest.rate:
        winners = {"Try first": fastest}
    elif cheapest is fastest:
        winners = {"Cheapest and fastest": fastest}
    for title, plan in winners.items():
        yield text.plain(f"{title}: {_name(plan)}{_time_and_cost(plan)}")
        yield text.plain(f"  {plan.command(typed)}")


def _name(plan: Plan) -> str:
    return f"{plan.case.strategy.name} at {plan.case.topology}"


def _time_and_cost(plan: Plan) -> str:
    hours_interval = plan.time_interval(plan.hours)
    if not (plan.hours and plan.device_hours and hours_interval):
        return ""
    time = text.estimate(3600 * plan.hours, [3600 * hours for hours in hours_interval])
    if not plan.price:
        return f", an estimated {time} and {text.device_time(plan.device_hours)}"
    low, high = (plan.price.show(hours * plan.case.topology.devices) for hours in hours_interval)
    return f", an estimated {time} for {plan.price.show(plan.device_hours)} ({low} to {high})"


def _nothing_fits(plans: Sequence[Plan], remedies: Sequence[str]) -> Iterator[str]:
    nearest = min(plans, key=lambda plan: plan.estimate.needed_bytes)
    needed, capacity = nearest.estimate.needed_bytes, nearest.estimate.capacity_bytes
    yield text.plain(
        f"Nothing fits. The nearest, {_name(nearest)}, needs {text.size(needed)} on each device, "
        f"which has {text.size(capacity)}."
    )
    if remedies:
        yield "It would fit with any of these:"
        yield from (f"- {remedy}" for remedy in remedies)
    else:
        yield "No single change is enough. Try a larger card, or a shorter length on more devices."


def _best_of_each_topology(plans: Sequence[Plan]) -> list[Plan]:
    """The fastest that fits, or else the smallest."""
    best = []
    for topology in dict.fromkeys(plan.case.topology for plan in plans):
        rivals = [plan for plan in plans if plan.case.topology == topology]
        fitting = [plan for plan in rivals if plan.estimate.fits]
        smallest = min(rivals, key=lambda plan: plan.estimate.needed_bytes)
        best.append(_fastest(fitting) if fitting else smallest)
    return sorted(best, key=lambda plan: plan.case.topology.devices)


def _cells(plan: Plan) -> dict[str, str]:
    case, fits = plan.case, plan.estimate.fits
    estimates = {}
    if plan.tokens_per_second:
        estimates["est. tokens/s"] = text.figure(plan.tokens_per_second)
    elif plan.rate:
        estimates["est. samples/s"] = text.figure(plan.samples_per_second)
    if plan.hours and plan.device_hours:
        estimates["est. time"] = text.duration(3600 * plan.hours)
        if plan.price:
            estimates["est. cost"] = plan.price.show(plan.device_hours)
    return {
        "topology": str(case.topology),
        "strategy": case.strategy.name,
        "micro-batch": f"{case.micro_batch} x {case.grad_accum}",
        "checkpointing": "on" if case.activation_checkpointing else "off",
        "needs": text.size(plan.estimate.needed_bytes),
        **{title: cell if fits else "" for title, cell in estimates.items()},
        "": "" if fits else "does not fit",
    }
