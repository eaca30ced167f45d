"""Our use of pytest-benchmark's private parts: recording, comparing, saving."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.storage.file import FileStorage

from epochbench import files
from epochbench.plugin import gating
from epochbench.results import storage
from epochbench.results.outcome import Measured, extra_info, standing_info
from epochbench.results.result import Baseline, Result
from epochbench.results.standing import Standing

_RECORDED = "_epochbench_measured"


def record(benchmark: BenchmarkFixture, result: Result, baseline: Baseline) -> None:
    """Give pytest-benchmark one round for each epoch. From here on, the case has a valid time."""
    outcome = Measured(result, baseline)
    times = [epoch.seconds for epoch in result.epochs]
    _record(benchmark, outcome, result.work, extra_info(outcome), times)


def record_standing(benchmark: BenchmarkFixture, standing: Standing) -> None:
    """Give pytest-benchmark one round for each attempt of a device or link."""
    _record(benchmark, standing, standing.work, standing_info(standing), standing.rounds)


def _record(
    benchmark: BenchmarkFixture,
    outcome: Measured | Standing,
    group: str | None,
    info: dict[str, Any],
    rounds: Sequence[float],
) -> None:
    setattr(benchmark, _RECORDED, outcome)
    if benchmark.disabled:
        return
    benchmark.group = group
    benchmark.extra_info.update(info)
    # The public interface would call the training itself, as often as it saw fit.
    stats = benchmark._make_stats(1)
    for seconds in rounds:
        stats.update(seconds)


def recorded(benchmark: BenchmarkFixture | None) -> Measured | Standing | None:
    return getattr(benchmark, _RECORDED, None)


def adopt(benchmark: BenchmarkFixture, item: pytest.Item) -> None:
    """Prepare a case's fixture before its test runs."""
    benchmark._mode = "epochbench"  # or a case with no time is said to have forgotten the fixture
    # pytest's own name starts at its root folder, which --data or --model can move.
    benchmark.fullname = f"{item.path.parent.name}/{item.path.name}::{item.name}"


def compare_with(
    config: pytest.Config, wanted: str | bool, planned: Mapping[str, tuple[str, str]]
) -> list[str]:
    """Load what --benchmark-compare asks for, and return the files to compare with."""
    session = config._benchmarksession  # type: ignore[attr-defined]
    session.compare = wanted
    if planned:
        session.compared_mapping = gating.matching(session, wanted, planned)
    else:  # benchmarks that are not ours
        session.handle_loading()
    return [str(path) for path in session.compared_mapping]


class Saver:
    """Saves in pytest-benchmark's place, through its hooks.

    Its own saving is not atomic, writes NaN, and saves nothing when every case has failed.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session = config._benchmarksession  # type: ignore[attr-defined]

    def take_over(self, save: Callable[[], None]) -> None:
        self._session.handle_saving = save

    def save(self, section: dict[str, Any], replacing: Path | None) -> Path | None:
        """Returns the file in the storage folder, if one was asked for."""
        session = self._session
        name = session.save or session.autosave
        if session.disabled or not (name or session.json):
            return None
        document = {**self._document(), "epochbench": section}
        content = storage.strict_json(document)
        if session.json:
            files.write_anywhere(Path(session.json), content)
        if not name:
            return None
        if not isinstance(session.storage, FileStorage):
            session.storage.save(document, name)
            return None
        folder: Path = session.storage.path / session.machine_id
        if replacing and replacing.parent == folder and replacing.exists():
            files.write_atomically(replacing, content)
            return replacing
        return storage.save_as_next(folder, name, content)

    def _document(self) -> dict[str, Any]:
        config, benchmarks = self._config, self._session.benchmarks
        commit_info = config.hook.pytest_benchmark_generate_commit_info(config=config)
        config.hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit_info)
        document: dict[str, Any] = config.hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=benchmarks,
            include_data=True,
            machine_info=self._session.get_machine_info(),
            commit_info=commit_info,
        )
        config.hook.pytest_benchmark_update_json(
            config=config, benchmarks=benchmarks, output_json=document
        )
        return document
