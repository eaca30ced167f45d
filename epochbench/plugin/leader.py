"""Makes this pytest process the leader of a run, or under a launcher perhaps one of its agents."""

import itertools
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pytest

from epochbench.errors import InputError
from epochbench.launch import startup
from epochbench.launch.job import Job
from epochbench.plan.options import Options, groups, read_one
from epochbench.plugin import pytest_private
from epochbench.plugin.collection import Collection
from epochbench.plugin.gates import Gates
from epochbench.plugin.outcomes import STOP_SIGNALS, Outcomes
from epochbench.plugin.session import SESSION, Session
from epochbench.plugin.summary import Summary
from epochbench.runner.context import RunContext
from epochbench.runner.progress import Display


def add_options(parser: pytest.Parser) -> None:
    previous = "general"
    for title, options in groups().items():
        group = parser.getgroup(f"epochbench: {title}", after=previous)
        previous = group.name
        for flags, option, default in options:
            takes: Any = {"metavar": option.metavar} if option.metavar else {"action": "store_true"}
            takes |= {"action": "append", "nargs": "?"} if option.repeats else {}
            advice = f"{option.help}. Default: {default}." if default else f"{option.help}."
            group.addoption(
                *flags, dest=f"epochbench{flags[0]}", default=None, help=advice, **takes
            )


@contextmanager
def lead(config: pytest.Config) -> Iterator[None]:
    with _as_usage_error():
        job = None if pytest_private.is_xdist_worker(config) else startup.current_job()
        shared = read_one(Options, "results_dir", partial(_typed, config)) or Options().results_dir
    startup.follow_unless_leader(job, shared)
    run, handlers = None, {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with _as_usage_error():
            session = config.stash[SESSION] = _session(config, job)
        run = session.run
        for hooks in (Collection, Outcomes, Summary, Gates):
            config.pluginmanager.register(hooks(config, session))
        yield
    finally:
        if run:
            run.close()
        if job and not (run and run.has_started_agents):
            with suppress(InputError):
                startup.release_fellow_tasks(job, shared)
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _typed(config: pytest.Config, flag: str) -> object:
    value = config.getoption(f"epochbench{flag}")
    if isinstance(value, list) and None in value:
        # argparse has taken `--script "-m module"` for a bare flag and pytest's own -m.
        pairs = itertools.pairwise(config.invocation_params.args)
        lost = (word for before, word in pairs if before == flag and word.startswith("-m "))
        value, config.option.markexpr = [one or next(lost, "") for one in value], ""
    return value


def _session(config: pytest.Config, job: Job | None) -> Session:
    options = Options.read(partial(_typed, config))
    parallel = pytest_private.is_xdist_worker(config) or config.getoption("numprocesses", None)
    _refuse_conflicts(config, options, job, parallel=bool(parallel))
    output = None if parallel or config.option.collectonly else os.dup(1)
    # Open MPI gives each task a terminal, even where its own output is a job's log.
    display = Display(output, may_draw=not (job and job.launcher == "mpirun"))
    run = RunContext(options, job=job, name=config.getoption("benchmark_save"), display=display)
    return Session(run, timed=not parallel)


def _refuse_conflicts(
    config: pytest.Config, options: Options, job: Job | None, *, parallel: bool
) -> None:
    ways = ("save", "autosave", "json", "compare")
    used = [f"--benchmark-{way}" for way in ways if config.getoption(f"benchmark_{way}")]
    if used and parallel:
        raise InputError(
            f"{used[0]} cannot be used with -n: the cases would compete for the cores. "
            "Remove one of the two."
        )
    if used and config.getoption("benchmark_disable") and not config.getoption("benchmark_enable"):
        raise InputError(f"{used[0]} cannot be used with --benchmark-disable.")
    if config.getoption("benchmark_compare_fail") and not config.getoption("benchmark_compare"):
        raise InputError("--benchmark-compare-fail needs a run: add --benchmark-compare.")
    for gate in ("require_expectations", "max_epoch_seconds", "min_speedup"):
        if parallel and getattr(options, gate):
            flag = f"--{gate.replace('_', '-')}"
            raise InputError(f"{flag} cannot be used with -n, which asserts no time.")
    if parallel and job and job.tasks > 1:
        raise InputError(f"-n cannot be used with several tasks of {job.launcher}. Remove -n.")
    if options.resume and not config.getoption("benchmark_save"):
        raise InputError("--resume needs the name of the run: add --benchmark-save=NAME.")


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
