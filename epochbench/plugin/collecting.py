"""Collection: one pytest case for each case of the matrix."""

from collections.abc import Generator
from typing import Any

import pytest

from epochbench.errors import InputError
from epochbench.plugin import selection
from epochbench.plugin.suite import Suite


class Collecting:
    def __init__(self, config: pytest.Config, suite: Suite) -> None:
        self._config = config
        self._suite = suite
        self._generated: list[pytest.Item] = []
        self._bad_input: InputError | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", f"{selection.MARK}(case): the case that a test runs")

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "training_case" not in metafunc.fixturenames or self._bad_input:
            return
        try:
            self._suite.expected(metafunc.definition.path.parent)
            selection.parametrize(metafunc, self._suite.matrix)
        except InputError as error:
            if hasattr(self._config, "workerinput"):  # xdist passes on only collection errors
                raise pytest.Collector.CollectError(str(error)) from None
            self._bad_input = error  # raised here, it would come with a traceback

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
