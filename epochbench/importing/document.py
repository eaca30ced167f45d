"""Imported cases as a pytest-benchmark document, in which every name says `imported`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from pytest_benchmark.stats import Stats

from epochbench.importing.timings import Key, Timing
from epochbench.results.outcome import SCHEMA

_NOT_IN_A_TABLE = (
    "device",
    "hosts",
    "global_batch",
    "samples_per_epoch",
    "samples_per_second",
    "startup_seconds",
    "epoch_losses",
    "peak_memory_bytes",
    "speedup",  # the report works these two out, against the baseline that it is asked for
    "efficiency",
)


def build(timings: Mapping[Key, Timing], *, source: str, includes_startup: bool) -> dict[str, Any]:
    benchmarks, unmeasured = [], []
    for key, timing in timings.items():
        rounds = [seconds for seconds in timing.epoch_seconds.values() if seconds]
        epochs = key.epochs or (None if None in timing.epoch_seconds else len(timing.epoch_seconds))
        settings = {"epochs": epochs, "precision": key.precision, "batch": key.batch}
        stated = [f"{name}={value}" for name, value in settings.items() if value]
        work = " ".join([key.model, "imported", *stated, *["with start-up"] * includes_startup])
        case_id = "-".join([key.model, key.strategy, str(key.topology), *stated, key.hardware])
        params = {**key._asdict(), **settings, "topology": str(key.topology), "device": None}
        info = {**params, "imported": source, "includes_startup": includes_startup}
        if len(rounds) < len(timing.epoch_seconds):
            reason = "the source gives no time: the run never finished"
            unmeasured.append(
                {"id": case_id, "status": "crashed", "reason": reason, "work": work, **info}
            )
            continue
        info = {
            **dict.fromkeys(_NOT_IN_A_TABLE),
            "status": "passed",
            **info,
            "final_loss": timing.final_loss,
        }
        info["null_reasons"] = {
            n: "not in the imported table" for n, v in info.items() if v is None
        }
        benchmarks.append(
            {
                "group": work,
                "name": f"imported[{case_id}]",
                "fullname": f"imported[{case_id}]",
                "param": case_id,
                "params": params,
                "extra_info": info,
                "options": {},
                "stats": _stats(rounds),
            }
        )
    return {
        "machine_info": {"imported": source},
        "commit_info": {},
        "benchmarks": benchmarks,
        "datetime": datetime.now(UTC).isoformat(),
        "version": version("pytest-benchmark"),
        "epochbench": {"schema": SCHEMA, "complete": True, "unmeasured": unmeasured},
    }


def _stats(rounds: list[float]) -> dict[str, Any]:
    stats = Stats()
    for seconds in rounds:
        stats.update(seconds)
    return {**stats.as_dict(), "data": rounds, "iterations": 1}
