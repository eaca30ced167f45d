"""Thirty short cases against one torchrun for each, and what a case costs beyond its work."""

from collections import defaultdict
from xml.etree import ElementTree

from epochbench.plan.case import WARM_UP_STEPS
from epochbench.results.case_record import CaseRecord
from perf.common import BIN, bench, scratch, seconds_of, show

ROUNDS, SEEDS, STEPS = 3, 5, 10
UNTIMED_STEPS = WARM_UP_STEPS + 2  # the last two are audited


def torchrun(row: CaseRecord) -> float:
    alone = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={row.topology.devices}"
    script = "-m", "perf.plain_script", row.strategy, str(STEPS)
    return seconds_of("env", "OMP_NUM_THREADS=1", BIN / "torchrun", *alone, *script)


def main() -> None:
    ours, theirs, checks, extra = [], [], defaultdict(list), defaultdict(list)
    options = ["--model=mnist_rnn", f"--steps={STEPS}", "--epochs=1", "--threads=1"]
    options.append(f"--seed={','.join(map(str, range(SEEDS)))}")
    for _ in range(ROUNDS):
        with scratch() as folder:
            seconds, run = bench(folder, *options, f"--junitxml={folder}/junit.xml")
            tests = ElementTree.parse(folder / "junit.xml").iter("testcase")
        taken = {test.attrib["name"]: float(test.attrib["time"]) for test in tests}
        rows = [row for row in run.records if row.epoch_seconds]
        ours.append(seconds)
        # The script takes no seed, so one run of it stands for each of a strategy's cases.
        theirs.append(SEEDS * sum(torchrun(row) for row in rows if row.seed == 0))
        for row in rows[1:]:  # the first also counts the model's FLOPs
            training, check = row.rounds[0] * (1 + UNTIMED_STEPS / STEPS), row.check_seconds or 0
            checks[row.strategy].append(check)
            extra[row.strategy].append(taken[f"test_train[{row.id}]"] - training - check)
    show(f"{len(rows)} cases with epochbench, checks included", ours, " s")
    show("with one torchrun each", theirs, " s")
    show("ratio", [slow / fast for slow, fast in zip(theirs, ours, strict=True)], "x")
    for strategy, costs in extra.items():
        show(f"{strategy}, a case beyond its training and its check", costs, " s")
        show("  its check", checks[strategy], " s")
