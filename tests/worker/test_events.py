"""One check, in one file, runs for workloads and for scripts."""

import math

import pytest
from support.scripts import DISTRIBUTED_TRAINING, PREAMBLE
from support.user_files import write_model

from epochbench.errors import CaseFailure
from epochbench.results.findings import Cause, Finding, Findings, SourceLine

CHECK = """
from epochbench.results.findings import Finding, Findings
from epochbench.worker.checks import Check

EVENTS = (
    "after_fetch before_forward before_backward before_update read_gradients after_update "
    "after_step"
)


class Listens(Check):
    heard = []

    def judge(self):
        counts = {event: self.heard.count(event) for event in EVENTS.split()}
        template = " ".join(f"{{{event}}}" for event in counts)
        return Findings(found=[Finding.wrong("planted", template, **counts)])


for event in EVENTS.split():
    setattr(Listens, event, lambda self, *_, event=event: self.heard.append(event))
check = Listens
"""


@pytest.mark.parametrize("source", ["workload", "script"])
def test_a_new_check_hears_each_event_of_four_steps(rig, tmp_path, source):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks/listens.py").write_text(CHECK)
    adds_it = f"from epochbench.worker import checks; checks.__path__.append('{tmp_path}/checks')\n"
    if source == "workload":
        runner = rig.runner(write_model(tmp_path, "net", adds_it))
    else:
        (tmp_path / "plain.py").write_text(f"{PREAMBLE}\n{adds_it}{DISTRIBUTED_TRAINING}")
        runner = rig.script(str(tmp_path / "plain.py"), "1x2", steps=3)
    with pytest.raises(CaseFailure, match=r"^wrong: 4 4 4 4 4 4 4$") as failure:
        runner.train()
    assert failure.value.kind == "planted"


def test_a_finding_keeps_its_figures_between_processes():
    finding = Finding.wrong("gap", "{name} is {gap:.2g} off.", name="{w}", gap=math.inf)
    finding = finding.because(Cause.of("ranks", "{ranks:,} ranks", ranks=1024))
    sent = Findings(found=[finding.at(SourceLine(file="a.py", number=3))], difference=math.inf)
    received = Findings.model_validate_json(sent.model_dump_json())
    assert received == sent
    verification = received.verification()
    assert verification.reason == "a.py, line 3: {w} is inf off. Likely cause: 1,024 ranks."
    assert (verification.verdict, verification.kind) == ("wrong", "gap")


def test_the_first_fault_decides_and_else_the_first_doubt():
    doubts = [Finding.not_verified(kind, "") for kind in ("first doubt", "second doubt")]
    faults = [Finding.wrong(kind, "") for kind in ("first fault", "second fault")]
    assert Findings(found=doubts).verification().kind == "first doubt"
    assert Findings(found=doubts + faults).verification().kind == "first fault"
    assert Findings(approximate=True).verification().verdict == "approximate"
