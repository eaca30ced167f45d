"""How the parts of a step and the findings are shown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epochbench.plan.topology import Topology
from epochbench.report import split
from epochbench.report.analysis.scaling import Cell
from epochbench.report.output import plots
from epochbench.results.case_record import CaseRecord
from epochbench.results.findings import SourceLine
from epochbench.results.split import Slowdown, StepSplit

NOTHING = dict.fromkeys(StepSplit.model_fields, 0.0)
splits = st.builds(StepSplit, **dict.fromkeys(NOTHING, st.floats(1e-3, 1)))


def cell(ranks, efficiency=1.0, slowdowns=()):
    record = CaseRecord.model_construct(
        id=str(len(ranks)),
        baseline="1",
        strategy="ddp",
        topology=Topology(nodes=1, per_node=len(ranks)),
        step_split=tuple(ranks),
        efficiency=efficiency,
        slowdowns=slowdowns,
    )
    return Cell(record)


def test_the_table_sets_each_case_beside_its_baseline():
    alone = StepSplit(**NOTHING | {"forward": 0.02, "backward": 0.04})
    late = alone.model_copy(update={"own_code": 0.03, "communication": 0.01})
    waiting = alone.model_copy(update={"waiting": 0.03, "communication": 0.01})
    (table,) = split.blocks([cell([alone]), cell([late, waiting], efficiency=0.6)], "net")
    assert [row[1:] for row in table.rows] == [
        ["60.0", "0.0", "20.0", "40.0", "0.0", "0.0", "0.0", "0.0"],
        ["100.0", "0.0", "20.0", "40.0", "10.0", "0.0", "15.0", "15.0"],
        ["40%", "0%", "0%", "0%", "10%", "0%", "15%", "15%"],
    ]


@given(alone=splits, ranks=st.lists(splits, min_size=2, max_size=4), efficiency=st.floats(0.01, 1))
def test_the_parts_explain_all_of_the_lost_efficiency(alone, ranks, efficiency):
    (table,) = split.blocks([cell([alone]), cell(ranks, efficiency)], "net")
    total, *parts = (int(entry.rstrip("%")) for entry in table.rows[-1][1:])
    assert total == pytest.approx(100 * (1 - efficiency), abs=0.51)
    assert sum(parts) == pytest.approx(total, abs=4)


def test_a_finding_that_cases_share_is_given_once_with_its_line_rank_and_worth():
    parts, line = StepSplit(**NOTHING | {"forward": 1}), SourceLine(file="train.py", number=14)
    alone = Slowdown(cause="own code", share=0.5, line=line)
    late = Slowdown(cause="own code", share=0.2, line=line, ranks=(1,))
    cells = cell([parts], slowdowns=(alone,)), cell([parts] * 2, slowdowns=(late,))
    assert list(split.blocks(cells, "net"))[1].items == [
        (
            "ddp at 1x2 (and 1 other): train.py:14 on rank 1: this line held up training for 20% "
            "of the step. Without that it would be 1.25 times as fast. Run it less often, or in a "
            "background thread."
        )
    ]


@pytest.mark.parametrize(("ranks", "bars"), [(2, 2), (5, 5), (8, 8), (1024, 8)])
def test_the_plot_has_a_bar_for_each_rank_or_for_the_extremes(ranks, bars):
    waits = [StepSplit(**NOTHING | {"waiting": rank + 1}) for rank in range(ranks)]
    (plot,) = plots._step_split([cell(waits)])
    shown = list(plot.draw.args[0])
    assert (len(shown), shown[0], shown[-1]) == (
        bars,
        f"ddp at 1x{ranks}, rank 0",
        f"ddp at 1x{ranks}, rank {ranks - 1}",
    )
    assert plot.render(["svg"])["svg"]
