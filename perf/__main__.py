"""`make perf`: benchmarks of epochbench itself. docs/performance.md has their results."""

import importlib
import sys

from epochbench.errors import unknown

DEFAULT = ("first_result", "step_time", "sweep", "commands", "projection", "data_memory", "scale")
ON_REQUEST = (
    "verdicts",
    "check_cost",
    "check_memory",
    "script_cost",
    "slowdowns",
    "forecast",
    "memory",
    "layouts",
    "plan",
    "faults",
    "gate_accuracy",
    "report_scale",
    "trace_memory",
    "capped_link",
    "search",
    "search_replay",
    "itwinai",
)

if __name__ == "__main__":
    for name in set(sys.argv[1:]) - {*DEFAULT, *ON_REQUEST}:
        sys.exit(str(unknown("benchmark", name, DEFAULT + ON_REQUEST)))
    for name in sys.argv[1:] or DEFAULT:
        print(f"\n{name}", flush=True)
        importlib.import_module(f"perf.{name}").main()
