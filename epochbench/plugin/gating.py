"""Holds `--benchmark-compare` to cases of the same work on the same hardware.

Left alone, it takes the last file whatever its hardware, and passes when no name matches.
"""

from collections.abc import Mapping
from typing import Any

from epochbench.errors import InputError


def matching(
    session: Any, wanted: str | bool, planned: Mapping[str, tuple[str, str]]
) -> dict[Any, Any]:
    """pytest-benchmark's `compared_mapping`. `planned` gives each case id's work and hardware."""
    # Naming a run just to look at it beside this one is no accident.
    any_hardware = wanted is not True and not session.compare_fail
    found: dict[Any, dict[str, Any]] = {}
    elsewhere = set()
    for path, run in session.storage.load(*([] if wanted is True else [wanted])):
        for benchmark in run["benchmarks"]:
            work, hardware = planned.get(benchmark.get("param"), (None, None))
            if work is None or benchmark["group"] != work:
                continue
            if any_hardware or benchmark["extra_info"].get("hardware") == hardware:
                found.setdefault(path, {})[benchmark["fullname"]] = benchmark
            else:
                elsewhere.add(str(benchmark["extra_info"].get("hardware")))
    if not found:
        other = f" Some ran on {' and '.join(sorted(elsewhere))}." if elsewhere else ""
        raise InputError(
            "--benchmark-compare: no saved case matches these in name, work and hardware."
            f"{other} Save a run here first, with the same options and --benchmark-save=NAME."
        )
    return dict([found.popitem()]) if wanted is True else found
