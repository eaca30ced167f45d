"""Imported cases as a pytest-benchmark document, in which every name says `imported`."""

import shlex
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from statistics import fmean
from typing import Any

from epochbench.importing.keys import Key
from epochbench.importing.timings import Timing
from epochbench.results.case_record import CaseRecord
from epochbench.results.metrics import METRICS
from epochbench.results.storage import benchmark_private
from epochbench.results.storage.writer import SCHEMA

_FROM_ROUNDS = "epoch_seconds", "total_seconds"
_ABSENT = "not in the imported table"
_NOT_IN_A_TABLE = ["device", "hosts", "global_batch", "samples_per_epoch", "epoch_losses"]
_NOT_IN_A_TABLE += [name for name in METRICS if METRICS[name].column and name not in _FROM_ROUNDS]


def build(timings: Mapping[Key, Timing], *, includes_startup: bool) -> dict[str, Any]:
    benchmarks = []
    unmeasured = []
    for key, timing in timings.items():
        params = _params(key, timing)
        labels = _labels(key, params)
        case_id = "-".join([key.model, key.strategy, str(key.topology), *labels, key.hardware])
        work = " ".join([key.model, "imported", *labels])
        if includes_startup:
            work += " with start-up"
        info = {**params, "imported": timing.source, "includes_startup": includes_startup}
        if key.round != "epoch":
            info |= {f"times_{key.round}s": True, "epochs": None}

        if timing.failure:
            status, reason = timing.failure
            ending = {"id": case_id, "status": status, "reason": reason, "work": work}
            unmeasured.append(ending | info)
            continue
        benchmarks.append(
            {
                "group": work,
                "name": f"imported[{case_id}]",
                "fullname": f"imported[{case_id}]",
                "param": case_id,
                "params": params,
                "extra_info": _record(case_id, key, timing, info).stored(),
                "options": {},
                "stats": benchmark_private.statistics(timing.rounds),
            }
        )

    sources = dict.fromkeys(timing.source for timing in timings.values())
    return {
        "machine_info": {"imported": ", ".join(sources)},
        "commit_info": {},
        "benchmarks": benchmarks,
        "datetime": datetime.now(UTC).isoformat(),
        "version": version("pytest-benchmark"),
        "epochbench": {
            "schema": SCHEMA,
            "complete": True,
            "command": shlex.join(["epochbench", *sys.argv[1:]]),
            "unmeasured": unmeasured,
        },
    }


def _params(key: Key, timing: Timing) -> dict[str, Any]:
    params = key._asdict()
    del params["round"], params["grad_accum"]
    epochs = key.epochs or timing.epochs
    return params | {"epochs": epochs, "topology": str(key.topology), "device": None}


def _labels(key: Key, params: dict[str, Any]) -> list[str]:
    """The settings that the table states, as a case's id and its group show them."""
    labels = [f"{name}={params[name]}" for name in ("epochs", "precision", "batch") if params[name]]
    if key.batch_mode:
        labels.append(key.batch_mode)
    if key.round != "epoch":
        labels.append(f"{key.round}s")
    return labels


def _record(case_id: str, key: Key, timing: Timing, info: dict[str, Any]) -> CaseRecord:
    fields = dict.fromkeys(_NOT_IN_A_TABLE) | info
    fields |= {"final_loss": timing.final_loss, "global_batch": key.global_batch}
    seconds = fmean(timing.rounds)
    fields["remarks"] = timing.remarks
    if len(timing.repeats) > 1:
        fields["repeat_epoch_seconds"] = timing.repeats
    if key.round == "token":
        per_device = 1 / seconds / key.topology.devices
        fields |= {"tokens_per_second": 1 / seconds, "tokens_per_second_per_device": per_device}
    elif key.round != "epoch":
        samples = key.global_batch or 1
        fields |= {"samples_per_epoch": samples, "samples_per_second": samples / seconds}
    if key.round == "step":
        fields |= {"steps_per_epoch": 1, "step_seconds": seconds}
    fields["null_reasons"] = {name: _ABSENT for name, value in fields.items() if value is None}
    return CaseRecord.model_validate({"id": case_id, "status": "passed", **fields})
