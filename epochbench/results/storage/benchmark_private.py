"""Our use of pytest-benchmark's private parts. Tested from pytest-benchmark 5.3."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.stats import Stats
from pytest_benchmark.storage.file import FileStorage
from pytest_benchmark.utils import get_machine_id

from epochbench import files
from epochbench.errors import InputError
from epochbench.results.fingerprint import Planned
from epochbench.results.storage import saved, writer

_OF_TABLE = re.compile("--benchmark-(columns|sort|group-by|name|time-unit)")
_DESCRIPTOR_FOLDERS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


def folder_in(storage: Path) -> Path:
    """Where this machine's runs go."""
    return storage / str(get_machine_id())


def statistics(rounds: list[float]) -> dict[str, Any]:
    stats = Stats()
    for seconds in rounds:
        stats.update(seconds)
    return {**stats.as_dict(), "data": rounds, "iterations": 1}


def adopt(benchmark: Any, fullname: str) -> None:
    """Prepare a case's fixture before its test runs."""
    benchmark._mode = "epochbench"  # or a case with no time is said to have forgotten the fixture
    benchmark.fullname = fullname


def add_rounds(benchmark: Any, rounds: Iterable[float]) -> None:
    """The public interface would call the training itself, as often as it saw fit."""
    stats = benchmark._make_stats(1)
    for seconds in rounds:
        stats.update(seconds)


class Plugin:
    """Compares and saves in place of the pytest-benchmark plugin of this run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session = config._benchmarksession  # type: ignore[attr-defined]
        self._has_begun_saving = False
        self.look_up_origin = cache(self._look_up_origin)

    def compare_with(
        self, wanted: str | bool, planned: Mapping[str, Planned], run_id: str | None
    ) -> list[str]:
        """Load what --benchmark-compare asks for, and return the files to compare with."""
        self._session.compare = wanted
        if planned:
            self._session.compared_mapping = self._matching(wanted, planned, run_id)
        else:  # benchmarks that are not ours
            self._session.handle_loading()
        return [str(path) for path in self._session.compared_mapping]

    def _matching(
        self, wanted: str | bool, planned: Mapping[str, Planned], run_id: str | None
    ) -> Any:
        """Only cases of the same work and hardware, which `planned` gives for each id.

        Left alone, it takes the last file whatever its hardware, and passes when no name matches.
        """
        # Naming a run just to look at it beside this one is no accident.
        any_hardware = wanted is not True and not self._session.compare_fail
        found: dict[Any, dict[str, Any]] = {}
        elsewhere, incomplete = set(), set()
        for path, run in self._session.storage.load(*([] if wanted is True else [wanted])):
            section = run.get("epochbench", {})
            if run_id and section.get("run_id") == run_id:  # the run that is being resumed
                continue
            if not section.get("complete", True):
                incomplete.add(path)
            for benchmark in run.get("benchmarks", ()):
                plan = planned.get(benchmark.get("param"))
                if plan is None or benchmark["group"] != plan.work:
                    continue
                theirs = benchmark["extra_info"].get("fingerprint")
                if theirs and plan.fingerprint and theirs != dict(plan.fingerprint):
                    continue
                if any_hardware or benchmark["extra_info"].get("hardware") == plan.hardware:
                    found.setdefault(path, {})[benchmark["fullname"]] = benchmark
                else:
                    elsewhere.add(str(benchmark["extra_info"].get("hardware")))
        if not found:
            other = f" Some ran on {' and '.join(sorted(elsewhere))}." if elsewhere else ""
            raise InputError(
                "--benchmark-compare: no saved case matches these in name, work and hardware."
                f"{other} Save a run here first, with the same options and --benchmark-save=NAME."
            )
        if wanted is not True:
            return found
        # A run that was killed, or is still running, would leave most cases with no comparison.
        latest = ([path for path in found if path not in incomplete] or list(found))[-1]
        return {latest: found[latest]}

    def uncompared(self) -> list[str]:
        """The ids of the timed cases that --benchmark-compare has no saved time for."""
        known = {name for run in self._session.compared_mapping.values() for name in run}
        timed = (benchmark for benchmark in self._session.benchmarks if benchmark)
        return [bench.param or bench.name for bench in timed if bench.fullname not in known]

    def has_regressions(self) -> bool:
        """By --benchmark-compare-fail, which itself fails a run only as it prints the summary."""
        return bool(self._session.performance_regressions)

    def save_through(self, save: Callable[[], None]) -> None:
        """Its own saving is not atomic, writes NaN, and saves nothing if every case failed."""
        self._session.handle_saving = save

    def hide_table(self, ours: int) -> None:
        """Unless it would show more than epochbench's own table does."""
        session, typed = self._session, map(str, self._config.invocation_params.args)
        is_asked_for = session.compare or session.verbose or any(map(_OF_TABLE.match, typed))
        if not (is_asked_for or session.histogram or len(session.benchmarks) > ours):
            session.quiet = True

    @property
    def is_saving(self) -> bool:
        session = self._session
        return bool(session.save or session.autosave or session.json) and not session.disabled

    def save(
        self, section: dict[str, Any], replacing: Path | None, *, is_resumed: bool, is_final: bool
    ) -> Path | None:
        """Returns the file in the storage folder, if one was asked for.

        A stream or a database cannot take back what it was given, so it gets only the final save.
        """
        session = self._session
        name = session.save or session.autosave
        document = {**self._document(), "epochbench": section}
        content = writer.strict_json(document)
        if session.json and (is_final or not _is_stream(Path(session.json))):
            files.write_anywhere(Path(session.json), content)
        if not name:
            return None
        if not isinstance(session.storage, FileStorage):
            if is_final:
                session.storage.save(document, name)
            return None
        folder: Path = session.storage.path / session.machine_id
        # A signal may have ended an earlier save before its file was noted.
        if (is_resumed or self._has_begun_saving) and not replacing:
            replacing = saved.with_run_id(folder, name, section["run_id"])
        self._has_begun_saving = True
        if replacing and replacing.parent == folder and replacing.exists():
            files.write_atomically(replacing, content)
            return replacing
        return writer.save_as_next(folder, name, content)

    def _look_up_origin(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The machine's and the commit's info. It takes py-cpuinfo and git up to a second."""
        config = self._config
        return (
            config.hook.pytest_benchmark_generate_machine_info(config=config),
            config.hook.pytest_benchmark_generate_commit_info(config=config),
        )

    @cached_property
    def _origin(self) -> dict[str, Any]:
        config = self._config
        machine_info, commit_info = self.look_up_origin()
        config.hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit_info)
        config.hook.pytest_benchmark_update_machine_info(config=config, machine_info=machine_info)
        return {"machine_info": machine_info, "commit_info": commit_info}

    def _document(self) -> dict[str, Any]:
        config, benchmarks = self._config, self._session.benchmarks
        document: dict[str, Any] = config.hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=benchmarks,
            include_data=True,
            **copy.deepcopy(self._origin),  # a user's hook may edit the document
        )
        config.hook.pytest_benchmark_update_json(
            config=config, benchmarks=benchmarks, output_json=document
        )
        return document


def _is_stream(path: Path) -> bool:
    """/dev/stdout is one even where the shell has pointed it at a file."""
    return path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file())
