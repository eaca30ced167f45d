"""What `epochbench forecast` says, and `epochbench report --forecast`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from epochbench import text
from epochbench.report import findings, tables
from epochbench.report.analysis.forecast import WIDEST_USEFUL, Forecast, Series
from epochbench.report.analysis.prices import Price, Prices
from epochbench.report.blocks import Answer, Block, Heading, Plots, Points, Table, Throughput


def document(all_series: Sequence[Series], prices: Prices) -> Iterator[Block]:
    groups: defaultdict[object, list[Series]] = defaultdict(list)
    for series in all_series:
        groups[series.kind, series.training.name].append(series)
    for group in groups.values():
        section = group[0].section
        record = group[0].like
        price = prices.get(section.hardware)
        preset = record.preset if record.follows_preset else None
        details = filter(None, [section.hardware, preset, record.precision, section.method])
        yield Heading(f"Forecast for {record.model} on {', '.join(details)}")
        headline = answer(group, price)
        if headline:
            yield Answer(headline)
            fastest, _ = _fastest(group)
            plotted = [series for series in group if series.section is fastest.section]
            yield Plots(Throughput(fastest.section, plotted))
        yield from blocks(group, price)
        cells = list(dict.fromkeys(cell for series in group for cell in series.section.valid))
        cautions = [*findings.doubts(cells), *findings.left_out(cells)]
        if cautions:
            yield Points(cautions)


def answer(all_series: Sequence[Series], price: Price | None) -> str | None:
    if not any(series.forecasts for series in all_series):
        return None
    series, best = _fastest(all_series)
    scale = best.whole_seconds / best.prediction.seconds
    time = text.estimate(best.whole_seconds, [scale * end for end in best.prediction.interval])
    has_other_batches = any(other.section is not series.section for other in all_series)
    batch = f" with {tables.batch(series.like)}" if has_other_batches else ""
    run = series.narrowing_run(best)
    caution = f" That is too uncertain to plan by. To narrow it, run {run}." if run else ""
    return (
        f"The fastest forecast is {series.strategy} at {best.topology}{batch}: about {time} for "
        f"{series.training.name}, or {findings.spent(best.device_hours, price)}.{caution}"
    )


def _fastest(all_series: Sequence[Series]) -> tuple[Series, Forecast]:
    pairs = ((series, forecast) for series in all_series for forecast in series.forecasts)
    return max(pairs, key=lambda pair: pair[1].samples_per_second)


def blocks(all_series: Sequence[Series], price: Price | None) -> Iterator[Block]:
    rows = [_row(series, forecast, price) for series in all_series for forecast in series.forecasts]
    if rows:
        caption = (
            f"Forecast, not measured: {tables.subject(all_series[0].like)} at other topologies. "
            f"Time and cost are for {all_series[0].training.name}."
        )
        header = ["strategy", "batch", "topology", "step (80% interval)", "samples/s", "efficiency"]
        header += ["time", "device-hours"]
        if price:
            header.append("cost")
        yield Table([*header, ""], rows, 3, caption)

    remarks = ((_name(series), remark) for series in all_series for remark in _remarks(series))
    points = []
    for remark, names in tables.grouped(remarks).items():
        holds_for_all = len(names) == len(all_series)
        points.append(remark if holds_for_all else f"{'; '.join(names)}: {remark}")
    yield Points(points)


def _row(series: Series, forecast: Forecast, price: Price | None) -> list[str]:
    row = [
        series.strategy,
        tables.batch(series.like).removeprefix("batch "),
        str(forecast.topology),
        text.estimate(forecast.prediction.seconds, forecast.prediction.interval),
        text.figure(forecast.samples_per_second),
        f"{forecast.efficiency:.0%}",
        text.duration(forecast.whole_seconds),
        text.figure(forecast.device_hours),
    ]
    if price:
        row.append(price.show(forecast.device_hours))
    return [*row, "forecast, uncertain" if forecast.is_too_wide else "forecast"]


def _name(series: Series) -> str:
    return f"{series.strategy} with {tables.batch(series.like)}"


def _remarks(series: Series) -> Iterator[str]:
    yield from (f"No forecast for {why}." for why in series.declined)
    if not series.forecasts:
        return
    if series.useful_up_to:
        yield f"More devices stop helping past {series.useful_up_to}."
    elif series.helps_as_far_as:
        yield f"More devices are forecast to help as far as {series.helps_as_far_as}."
    runs = ((str(f.topology), series.narrowing_run(f) or "") for f in series.forecasts)
    for run, topologies in tables.grouped(runs).items():
        if run:
            yield (
                f"At {', '.join(topologies)} the interval is over {WIDEST_USEFUL} times wide. One "
                f"run would narrow it: {run}."
            )
    yield f"The forecast rests on {series.rests_on}."
    unseen = dict.fromkeys(
        effect for forecast in series.forecasts for effect in forecast.prediction.unseen
    )
    if unseen:
        yield f"Intervals are wider for what no run has shown: {', '.join(unseen)}."


def records(all_series: Sequence[Series], prices: Prices) -> Iterator[dict[str, Any]]:
    for series in all_series:
        like = series.like
        price = prices.get(series.section.hardware)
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
                "narrowing_run": series.narrowing_run(forecast),
            }
