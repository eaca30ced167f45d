"""Turns cases into pytest's parameters, and keeps each selected case's baseline in the run."""

from collections.abc import Mapping, Sequence

import pytest

from epochbench.plan.script_case import AnyCase
from epochbench.plugin import pytest_private
from epochbench.results.check_result import Component

MARK = "benchcase"
COMPONENT_MARK = "benchpart"
CHECKPOINT_MARK = "benchsave"

# Plain values, which pytest-benchmark saves as `params` and can group by.
_PARAMETERS = ("model", "strategy", "device", "topology", "epochs", "preset", "batch", "precision")


def parametrize(
    metafunc: pytest.Metafunc, matrix: Mapping[AnyCase, str | None], mark: str = MARK
) -> None:
    parameters = []
    for case, skip_reason in matrix.items():
        marks = [getattr(pytest.mark, mark)(case=case)]
        if skip_reason:
            marks.append(pytest.mark.skip(reason=skip_reason))
        settings = case.settings() | ({"batch": "max"} if case.largest_batch else {})
        parameters.append(pytest.param(*map(settings.get, _PARAMETERS), id=case.id, marks=marks))
    pytest_private.allow_parameters(metafunc, _PARAMETERS)
    metafunc.parametrize(_PARAMETERS, parameters)


def case_of(item: pytest.Item) -> AnyCase | None:
    mark = item.get_closest_marker(MARK)
    return mark.kwargs["case"] if mark else None


def checkpoint_of(item: pytest.Item) -> AnyCase | None:
    mark = item.get_closest_marker(CHECKPOINT_MARK)
    return mark.kwargs["case"] if mark else None


def parametrize_checks(metafunc: pytest.Metafunc, fixture: str, found: Sequence[Component]) -> None:
    mark = getattr(pytest.mark, COMPONENT_MARK)
    parameters = [pytest.param(one.id, id=one.id, marks=mark(component=one)) for one in found]
    if not found:
        alone = pytest.mark.skip(reason="one device alone has no link to check")
        parameters = [pytest.param(None, id="none", marks=alone)]
    metafunc.parametrize(fixture, parameters, indirect=True)


def component_of(item: pytest.Item) -> Component | None:
    mark = item.get_closest_marker(COMPONENT_MARK)
    return mark.kwargs["component"] if mark else None


def with_baselines(
    selected: Sequence[pytest.Item],
    generated: Sequence[pytest.Item],
    matrix: Mapping[AnyCase, str | None],
) -> list[pytest.Item]:
    """The selection, with the baseline of every case that will run put ahead of it."""
    item_of = {(_function(item), case_of(item)): item for item in generated}
    ordered: dict[str, pytest.Item] = {}
    for item in selected:
        if (case := case_of(item)) and not matrix[case]:
            baseline = item_of[_function(item), case.baseline()]
            ordered.setdefault(baseline.nodeid, baseline)
        ordered.setdefault(item.nodeid, item)
    return list(ordered.values())


def _function(item: pytest.Item) -> tuple[object, str]:
    return item.parent and item.parent.nodeid, getattr(item, "originalname", item.name)
