"""Makes this pytest process the leader of a run, or under srun perhaps one of its agents."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from epochbench.errors import InputError
from epochbench.launch import slurm, startup
from epochbench.plan.options import Options
from epochbench.plugin import arguments
from epochbench.plugin.collecting import Collecting
from epochbench.plugin.concluding import Concluding
from epochbench.plugin.progress import Display
from epochbench.plugin.running import Running
from epochbench.plugin.site import Site
from epochbench.plugin.suite import SUITE, Suite


@contextmanager
def lead(config: pytest.Config) -> Iterator[None]:
    job = slurm.current_job()
    shared = _shared_folder(config)
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        startup.follow_unless_leader(job, shared)
    site = None
    try:
        with _as_usage_error():
            suite = config.stash[SUITE] = _suite(config, None if is_worker else job)
        site = suite.site
        for stage in (Collecting, Running, Concluding):
            config.pluginmanager.register(stage(config, suite))
        yield
    finally:
        if site:
            site.close()
        if job and not is_worker and not (site and site.has_summoned_agents):
            with suppress(InputError):
                startup.release_fellow_tasks(job, shared)


def _suite(config: pytest.Config, job: slurm.Job | None) -> Suite:
    options = arguments.read(config)
    parallel = hasattr(config, "workerinput") or bool(config.getoption("numprocesses", None))
    _refuse_conflicts(config, options, job, parallel=parallel)
    quiet = parallel or config.option.collectonly
    display = Display(None if quiet else os.dup(1))
    site = Site(options, job=job, name=config.getoption("benchmark_save"), display=display)
    return Suite(site, timed=not parallel)


def _refuse_conflicts(
    config: pytest.Config, options: Options, job: slurm.Job | None, *, parallel: bool
) -> None:
    ways = ("save", "autosave", "json", "compare")
    used = [f"--benchmark-{way}" for way in ways if config.getoption(f"benchmark_{way}")]
    if used and parallel:
        raise InputError(
            f"{used[0]} cannot be used with -n: under xdist the cases compete for the cores, and "
            "their times mean nothing. Leave one of the two out."
        )
    if used and config.getoption("benchmark_disable") and not config.getoption("benchmark_enable"):
        raise InputError(f"{used[0]} cannot be used with --benchmark-disable.")
    if parallel and options.require_expectations:
        raise InputError("--require-expectations cannot be used with -n, which asserts no time.")
    if parallel and job and job.tasks > 1:
        raise InputError("-n cannot be used under srun with several tasks. Leave -n out.")
    if options.resume and not config.getoption("benchmark_save"):
        raise InputError("--resume needs the name of the run: add --benchmark-save=NAME.")


def _shared_folder(config: pytest.Config) -> Path:
    with _as_usage_error():
        return Path(arguments.read_one(config, "results_dir"))


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
