"""Imported cases as a pytest-benchmark document, in which every name says `imported`."""

import shlex
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from statistics import fmean
from typing import Any

from epochbench.importing.timings import Key, Timing
from epochbench.results.case_record import CaseRecord
from epochbench.results.metrics import METRICS
from epochbench.results.storage import benchmark_private
from epochbench.results.storage.writer import SCHEMA

_FROM_ROUNDS = "epoch_seconds", "total_seconds"
_ABSENT = "not in the imported table"
_NOT_IN_A_TABLE = ["device", "hosts", "global_batch", "samples_per_epoch", "epoch_losses"]
_NOT_IN_A_TABLE += [name for name in METRICS if METRICS[name].column and name not in _FROM_ROUNDS]


def build(
    timings: Mapping[Key, Timing], *, source: str, includes_startup: bool, of_steps: bool = False
) -> dict[str, Any]:
    benchmarks, unmeasured = [], []
    for key, timing in timings.items():
        rounds = [seconds for seconds in timing.epoch_seconds.values() if seconds]
        epochs = key.epochs or (None if None in timing.epoch_seconds else len(timing.epoch_seconds))
        settings = {"epochs": epochs, "precision": key.precision, "batch": key.batch}
        stated = [f"{name}={value}" for name, value in settings.items() if value]
        stated += filter(None, [key.batch_mode, "steps" * of_steps])
        work = " ".join([key.model, "imported", *stated, *["with start-up"] * includes_startup])
        case_id = "-".join([key.model, key.strategy, str(key.topology), *stated, key.hardware])
        params = {**key._asdict(), **settings, "topology": str(key.topology), "device": None}
        info = {**params, "imported": source, "includes_startup": includes_startup}
        info |= {"times_steps": True, "epochs": None} if of_steps else {}
        if len(rounds) < len(timing.epoch_seconds):
            reason = "the source gives no time: the run never finished"
            unmeasured.append(
                {"id": case_id, "status": "crashed", "reason": reason, "work": work, **info}
            )
            continue
        info = dict.fromkeys(_NOT_IN_A_TABLE) | info | {"final_loss": timing.final_loss}
        if key.batch and key.batch_mode:
            devices = 1 if key.batch_mode == "global" else key.topology.devices
            info["global_batch"] = samples = key.batch * devices
            if of_steps:
                info |= {"steps_per_epoch": 1, "samples_per_epoch": samples}
                info |= {
                    "step_seconds": fmean(rounds),
                    "samples_per_second": samples / fmean(rounds),
                }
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
        "machine_info": {"imported": source},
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
