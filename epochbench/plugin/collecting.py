"""Collection: one pytest case for each case of the matrix, each device and each link."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from epochbench.errors import InputError
from epochbench.plugin import selection
from epochbench.plugin.suite import Suite

_ONLY_WHEN_NAMED = "test_devices.py", "test_links.py"
_PARAMETRIZING = {"training_case", "device_check", "link_check"}


class Collecting:
    def __init__(self, config: pytest.Config, suite: Suite) -> None:
        self._config = config
        self._suite = suite
        self._generated: list[pytest.Item] = []
        self._bad_input: InputError | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", f"{selection.MARK}(case): the case that a test runs")
        config.addinivalue_line("markers", f"{selection.PART_MARK}(part): what a test checks")

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """pytest does not ask this about a file that the command line names."""
        is_ours = collection_path.parent.name == "bench"
        return (is_ours and collection_path.name in _ONLY_WHEN_NAMED) or None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not (fixtures := _PARAMETRIZING.intersection(metafunc.fixturenames)) or self._bad_input:
            return
        try:
            self._suite.expected(metafunc.definition.path.parent)
            self._parametrize(metafunc, fixtures.pop())
        except InputError as error:
            if hasattr(self._config, "workerinput"):  # xdist passes on only collection errors
                raise pytest.Collector.CollectError(str(error)) from None
            self._bad_input = error  # raised here, it would come with a traceback

    def _parametrize(self, metafunc: pytest.Metafunc, fixture: str) -> None:
        suite = self._suite
        if fixture == "training_case":
            selection.parametrize(metafunc, suite.matrix)
            return
        if not suite.timed:
            raise InputError("devices and links cannot be checked with -n. Leave it out.")
        parts = suite.acceptance.devices if fixture == "device_check" else suite.acceptance.links
        selection.parametrize_parts(metafunc, fixture, parts)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        """See every case, before --lf or a node id narrows the collection."""
        made = yield
        if self._bad_input:
            return []
        if isinstance(made, list):
            self._generated += filter(selection.case_of, made)
        return made

    def pytest_sessionstart(self) -> None:
        # Registered last, so that it wraps every other selection, --lf and --ff included.
        self._config.pluginmanager.register(_LastWord(self))

    def complete(self, items: list[pytest.Item]) -> None:
        if self._bad_input:
            raise pytest.UsageError(str(self._bad_input))
        self._suite.acceptance.selected = list(filter(None, map(selection.part_of, items)))
        if not self._generated:
            return
        items[:] = selection.with_baselines(items, self._generated, self._suite.matrix)
        self._suite.selected = list(dict.fromkeys(filter(None, map(selection.case_of, items))))
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            running = {item.nodeid for item in items}
            dropped = reporter.stats.pop("deselected", [])
            if dropped := [item for item in dropped if item.nodeid not in running]:
                reporter.stats["deselected"] = dropped


class _LastWord:
    def __init__(self, collecting: Collecting) -> None:
        self._collecting = collecting

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        self._collecting.complete(items)
