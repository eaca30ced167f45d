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
    benchmarks, unmeasured = [], []
    for key, timing in timings.items():
        rounds, epochs = timing.rounds, key.epochs or timing.epochs
        settings = {"epochs": epochs, "precision": key.precision, "batch": key.batch}
        stated = [f"{name}={value}" for name, value in settings.items() if value]
        stated += filter(None, [key.batch_mode, f"{key.round}s" * (key.round != "epoch")])
        work = " ".join([key.model, "imported", *stated, *["with start-up"] * includes_startup])
        case_id = "-".join([key.model, key.strategy, str(key.topology), *stated, key.hardware])
        params = {**key._asdict(), **settings, "topology": str(key.topology), "device": None}
        del params["round"]
        info = {**params, "imported": timing.source, "includes_startup": includes_startup}
        info |= {f"times_{key.round}s": True, "epochs": None} if key.round != "epoch" else {}
        if timing.failure:
            status, reason = timing.failure
            ending = {"id": case_id, "status": status, "reason": reason, "work": work}
            unmeasured.append(ending | info)
            continue
        info = dict.fromkeys(_NOT_IN_A_TABLE) | info
        info |= {"final_loss": timing.final_loss, "global_batch": key.global_batch}
        if key.round != "epoch":
            samples = key.global_batch or 1
            info |= {"samples_per_epoch": samples, "samples_per_second": samples / fmean(rounds)}
        if key.round == "step":
            info |= {"steps_per_epoch": 1, "step_seconds": fmean(rounds)}
        info["null_reasons"] = {name: _ABSENT for name, value in info.items() if value is None}
        record = CaseRecord.model_validate({"id": case_id, "status": "passed", **info})
        benchmarks.append(
            {
                "group": work,
                "name": f"imported[{case_id}]",
                "fullname": f"imported[{case_id}]",
                "param": case_id,
                "params": params,
                "extra_info": record.stored(),
                "options": {},
                "stats": benchmark_private.statistics(rounds),
            }
        )
    command = shlex.join(["epochbench", *sys.argv[1:]])
    return {
        "machine_info": {"imported": ", ".join(dict.fromkeys(t.source for t in timings.values()))},
        "commit_info": {},
        "benchmarks": benchmarks,
        "datetime": datetime.now(UTC).isoformat(),
        "version": version("pytest-benchmark"),
        "epochbench": {
            "schema": SCHEMA,
            "complete": True,
            "command": command,
            "unmeasured": unmeasured,
        },
    }
