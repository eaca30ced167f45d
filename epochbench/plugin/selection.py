"""Turns cases into pytest's parameters, and keeps each selected case's baseline in the run."""

from collections.abc import Sequence

import pytest

from epochbench.plan.case import Case
from epochbench.plan.matrix import Matrix
from epochbench.results.standing import Part

MARK = "benchcase"
PART_MARK = "benchpart"

# Plain values, which pytest-benchmark saves as `params` and can group by.
_PARAMETERS = ("model", "strategy", "device", "topology", "epochs", "preset", "batch", "precision")


def parametrize(metafunc: pytest.Metafunc, matrix: Matrix) -> None:
    parameters = []
    for case, skip_reason in matrix.items():
        marks = [getattr(pytest.mark, MARK)(case=case)]
        if skip_reason:
            marks.append(pytest.mark.skip(reason=skip_reason))
        names = case.model.name, case.strategy.name, case.device, str(case.topology)
        batch = "max" if case.largest_batch else case.batch
        values = *names, case.epochs, case.preset, batch, case.precision
        parameters.append(pytest.param(*values, id=case.id, marks=marks))
    # A test may take any of them as an argument, and need not take all.
    metafunc.fixturenames.extend(name for name in _PARAMETERS if name not in metafunc.fixturenames)
    metafunc.parametrize(_PARAMETERS, parameters)


def case_of(item: pytest.Item) -> Case | None:
    mark = item.get_closest_marker(MARK)
    return mark.kwargs["case"] if mark else None


def parametrize_parts(metafunc: pytest.Metafunc, fixture: str, parts: Sequence[Part]) -> None:
    parameters = [
        pytest.param(part.id, id=part.id, marks=getattr(pytest.mark, PART_MARK)(part=part))
        for part in parts
    ]
    if not parts:
        alone = pytest.mark.skip(reason="one device alone has no link to check")
        parameters = [pytest.param(None, id="none", marks=alone)]
    metafunc.parametrize(fixture, parameters, indirect=True)


def part_of(item: pytest.Item) -> Part | None:
    mark = item.get_closest_marker(PART_MARK)
    return mark.kwargs["part"] if mark else None


def with_baselines(
    selected: Sequence[pytest.Item], generated: Sequence[pytest.Item], matrix: Matrix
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


def _function(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]
