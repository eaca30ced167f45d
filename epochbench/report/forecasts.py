"""What `epochbench forecast` says, and `epochbench report --forecast`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from epochbench import text
from epochbench.report import findings, tables
from epochbench.report.analysis.forecast import MOST_NODES, Forecast, Series
from epochbench.report.analysis.prices import Price, Prices
from epochbench.report.blocks import Answer, Block, Heading, Note, Plots, Points, Table, Throughput


def document(every: Sequence[Series], prices: Prices) -> Iterator[Block]:
    alike: defaultdict[object, list[Series]] = defaultdict(list)
    for series in every:
        alike[series.kind, series.training.name].append(series)
    for found in alike.values():
        section, record = found[0].section, found[0].like
        price = prices.get(section.hardware)
        preset = record.preset if record.follows_preset else None
        details = filter(None, [section.hardware, preset, record.precision, section.method])
        yield Heading(f"Forecast for {record.model} on {', '.join(details)}")
        if said := answer(found, price):
            yield Answer(said)
            shown = _fastest(found)[0].section
            yield Plots(Throughput(shown, [one for one in found if one.section is shown]))
        yield from blocks(found, price)
        cells = list(dict.fromkeys(cell for one in found for cell in one.section.valid))
        if cautions := [*findings.doubts(cells), *findings.left_out(cells)]:
            yield Points(cautions)


def answer(every: Sequence[Series], price: Price | None) -> str | None:
    if not any(series.forecasts for series in every):
        return None
    series, best = _fastest(every)
    scale = best.whole_seconds / best.prediction.seconds
    time = text.estimate(best.whole_seconds, [scale * end for end in best.prediction.interval])
    batch = f" with {tables.batch(series.like)}" * (len({id(one.section) for one in every}) > 1)
    return (
        f"The fastest forecast is {series.strategy} at {best.topology}{batch}: about {time} for "
        f"{series.training.name}, or {findings.spent(best.device_hours, price)}."
    )


def _fastest(every: Sequence[Series]) -> tuple[Series, Forecast]:
    pairs = ((series, forecast) for series in every for forecast in series.forecasts)
    return max(pairs, key=lambda pair: pair[1].samples_per_second)


def blocks(every: Sequence[Series], price: Price | None) -> Iterator[Block]:
    rows = [
        [
            series.strategy,
            tables.batch(series.like).removeprefix("batch "),
            str(forecast.topology),
            text.estimate(forecast.prediction.seconds, forecast.prediction.interval),
            text.figure(forecast.samples_per_second),
            f"{forecast.efficiency:.0%}",
            text.duration(forecast.whole_seconds),
            text.figure(forecast.device_hours),
            *([price.show(forecast.device_hours)] if price else []),
            "forecast",
        ]
        for series in every
        for forecast in series.forecasts
    ]
    if rows:
        yield Note(f"Forecast, not measured. Time and cost are for {every[0].training.name}.")
        header = ["strategy", "batch", "topology", "step (80% interval)", "samples/s", "efficiency"]
        yield Table([*header, "time", "device-hours", *["cost"] * bool(price), ""], rows, 3)
    remarks = tables.grouped((name(one), remark) for one in every for remark in _remarks(one))
    yield Points([
        remark if len(names) == len(every) else f"{'; '.join(names)}: {remark}"
        for remark, names in remarks.items()
    ])  # fmt: skip


def name(series: Series) -> str:
    return f"{series.strategy} with {tables.batch(series.like)}"


def _remarks(series: Series) -> Iterator[str]:
    yield from (f"No forecast for {why}." for why in series.declined)
    if not series.forecasts:
        return
    if series.useful_up_to:
        yield f"More devices stop helping past {series.useful_up_to}."
    elif series.helps_all_the_way:
        yield f"More devices are forecast to help as far as {MOST_NODES} nodes."
    yield f"The forecast rests on {series.rests_on}."
    if unseen := dict.fromkeys(what for one in series.forecasts for what in one.prediction.unseen):
        yield f"Intervals are wider for what no run has shown: {', '.join(unseen)}."


def records(every: Sequence[Series], prices: Prices) -> Iterator[dict[str, Any]]:
    for series in every:
        like, price = series.like, prices.get(series.section.hardware)
        for forecast in series.forecasts:
            prediction = forecast.prediction
            yield {
                "model": like.model,
                "strategy": series.strategy,
                "topology": str(forecast.topology),
                "batch": like.batch,
                "batch_mode": like.batch_mode,
                "precision": like.precision,
                "hardware": series.section.hardware,
                "method": series.section.method,
                "step_seconds": prediction.seconds,
                "step_seconds_interval": prediction.interval,
                "compute_seconds": prediction.compute_seconds,
                "samples_per_second": forecast.samples_per_second,
                "efficiency": forecast.efficiency,
                "cost_of": series.training.name,
                "seconds": forecast.whole_seconds,
                "device_hours": forecast.device_hours,
                "cost": price and price.per_device_hour * forecast.device_hours,
                "useful_up_to": series.useful_up_to and str(series.useful_up_to),
                "rests_on": series.rests_on,
                "unseen": prediction.unseen,
            }
