"""Collection: one pytest case for each case of the matrix, each device and each link."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from epochbench.errors import InputError
from epochbench.plugin import pytest_private, selection
from epochbench.plugin.session import Session

_ONLY_WHEN_NAMED = "test_checkpoints.py", "test_devices.py", "test_links.py", "test_storage.py"
_PARAMETRIZING = {
    "training_case",
    "checkpoint_check",
    "device_check",
    "link_check",
    "storage_check",
}
_COMPONENTS = {"device_check": "devices", "link_check": "links", "storage_check": "storage"}


class Collection:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config = config
        self._session = session
        self._generated: list[pytest.Item] = []
        self._bad_input: InputError | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", f"{selection.MARK}(case): the case that a test runs")
        config.addinivalue_line("markers", f"{selection.COMPONENT_MARK}: what a test checks")
        config.addinivalue_line("markers", f"{selection.CHECKPOINT_MARK}(case): the case to resume")

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """pytest does not ask this about a file that the command line names."""
        is_ours = collection_path.parent.name == "bench"
        return (is_ours and collection_path.name in _ONLY_WHEN_NAMED) or None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not (fixtures := _PARAMETRIZING.intersection(metafunc.fixturenames)) or self._bad_input:
            return
        try:
            self._session.expected(metafunc.definition.path.parent)
            self._parametrize(metafunc, fixtures.pop())
        except InputError as error:
            if pytest_private.is_xdist_worker(self._config):  # xdist relays only collection errors
                raise pytest.Collector.CollectError(str(error)) from None
            self._bad_input = error  # raised here, it would come with a traceback

    def _parametrize(self, metafunc: pytest.Metafunc, fixture: str) -> None:
        session = self._session
        if fixture == "training_case":
            selection.parametrize(metafunc, session.training.matrix)
            return
        if not session.timed:
            what = _COMPONENTS.get(fixture, "checkpoints")
            raise InputError(f"{what} cannot be checked with -n. Remove -n.")
        if fixture == "checkpoint_check":
            selection.parametrize(metafunc, session.checkpoints.matrix, selection.CHECKPOINT_MARK)
            return
        components = getattr(session.checks, _COMPONENTS[fixture])
        selection.parametrize_checks(metafunc, fixture, components)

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
        training, checks = self._session.training, self._session.checks
        checks.selected = list(filter(None, map(selection.component_of, items)))
        self._session.checkpoints.selected = list(filter(None, map(selection.checkpoint_of, items)))
        if not self._generated:
            return
        items[:] = selection.with_baselines(items, self._generated, training.matrix)
        training.selected = list(dict.fromkeys(filter(None, map(selection.case_of, items))))
        pytest_private.uncount_deselected(self._config, {item.nodeid for item in items})


class _LastWord:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        self._collection.complete(items)
