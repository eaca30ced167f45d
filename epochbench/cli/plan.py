"""`epochbench plan`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from epochbench import text
from epochbench.cli import settings as suite
from epochbench.cli.runs import RUN, STORAGE, Storage, warn
from epochbench.errors import InputError
from epochbench.plan import cards, parsers

if TYPE_CHECKING:
    from epochbench.planner.local import Row


@suite.takes_settings(hidden=("--steps", "--seed", "--threads", "--compile"))
def plan(
    runs: Annotated[
        list[str] | None, Argument(help=f"{RUN} Its times take the place of published ones.")
    ] = None,
    hardware: suite.Hardware = None,
    tokens: Annotated[
        str | None,
        Option(metavar="N", help="To train on, as in 1B. Default: the workload's epochs."),
    ] = None,
    price: Annotated[str | None, Option(help="Of a device-hour, as in 2.50.")] = None,
    no_checkpointing: Annotated[
        bool, Option("--no-activation-checkpointing", help="Consider only plans without it.")
    ] = False,
    form: suite.Form = "terminal",
    storage: Storage = STORAGE,
    **typed: object,
) -> None:
    """Find the cheapest and the fastest settings that fit, with no GPU."""
    from epochbench.planner import answer, local, remedies, search
    from epochbench.planner.measured import Measured
    from epochbench.planner.plans import Plan, published_rate
    from epochbench.report.analysis import prices
    from epochbench.results.storage import saved

    as_json = suite.is_json(form)
    given = suite.read(typed)
    if "model" not in given:
        raise InputError("name the model to plan for, as in --model hf:NAME.")
    if no_checkpointing and given.setdefault("activation_checkpointing", False):
        raise InputError("give --activation-checkpointing or its opposite, and not both.")
    token_count = None if tokens is None else parsers.tokens(tokens)
    saved_runs = saved.load(runs, storage, warn) if runs else []
    records = [record for run in saved_runs for record in run.records]
    saved_cards = {cards.named(record.hardware or "") for record in records} - {None}
    if hardware is None and len(saved_cards) == 1 and "device" not in given:
        hardware = next(card.name for card in saved_cards if card)
    card = None if hardware is None else cards.find(hardware)
    price_options = [] if price is None else [price]
    if card:
        prices.parse(price_options, [card.name])  # to refuse a bad one at once

    with local.opened(given, card) as planner:
        rows = search.rows(planner, given)
        if not any(row.estimate for row in rows):
            raise InputError("\n".join(["nothing could be planned:", *_left_out(rows)]))
        price_of = prices.parse(price_options, {row.target.hardware for row in rows})
        measured = Measured(records, planner, given)
        jobs: defaultdict[str, list[Plan]] = defaultdict(list)
        for row in rows:
            case, device, estimate = row.case, row.target.hardware, row.estimate
            if not estimate:
                continue
            if token_count and not estimate.tokens_per_sample:
                raise InputError(f"{case.model.name} counts no tokens. Remove --tokens.")
            rate = measured.rate(row, estimate) if runs else published_rate(case, estimate, device)
            found = Plan(case, device, estimate, rate, token_count, price_of.get(device))
            jobs[answer.job_of(found)].append(found)
        lines: list[str] = []
        for plans in jobs.values():
            is_stuck = not as_json and not any(found.estimate.fits for found in plans)
            changes = list(remedies.find(planner, given, plans)) if is_stuck else []
            lines += answer.lines(plans, changes, typed)

    if "strategy" in given:
        planned = {(row.case.strategy, row.case.topology) for row in rows if row.estimate}
        lost = [row for row in rows if (row.case.strategy, row.case.topology) not in planned]
        for line in _left_out(lost):
            warn(f"not planned: {line}")
    if as_json:
        print(
            json.dumps(
                [found.record(typed) for plans in jobs.values() for found in plans], indent=2
            )
        )
    else:
        print(*lines, *answer.notes(list(jobs.values()), typed), sep="\n")


def _left_out(rows: Sequence["Row"]) -> Iterator[str]:
    """Each reason once, with the first case that it holds for."""
    first_cases = {row.reason: row.case for row in reversed(rows)}
    for reason, case in reversed(first_cases.items()):
        yield text.plain(f"{case.strategy.name} at {case.topology}: {reason}")
