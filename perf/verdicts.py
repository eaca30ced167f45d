"""How many planted mistakes the checks catch, and how many correct runs they accuse.

The runs are in tests/verdicts.
"""

import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

from epochbench import locations
from perf.common import BIN, scratch


def main() -> None:
    with scratch() as folder:
        report = folder / "verdicts.xml"
        command = [
            str(BIN / "pytest"),
            "tests/worker/test_verdicts.py",
            "--all-verdicts",
            "-n2",
            "-q",
        ]
        command += ["--tb=line", "-o", "junit_family=xunit1", f"--junitxml={report}"]
        done = subprocess.run(command, cwd=locations.ROOT, capture_output=True, text=True)
        tests = ElementTree.parse(report).iter("testcase")
        runs = [{p.get("name"): p.get("value") for p in test.iter("property")} for test in tests]
    for title, is_wrong in {"wrong runs": True, "correct runs": False}.items():
        kind = [run for run in runs if (run.get("expected") == "wrong") == is_wrong]
        found = Counter(run.get("found", "skipped") for run in kind)
        print(f"  {len(kind)} {title}: {', '.join(f'{n} {v}' for v, n in found.most_common())}")
    if done.returncode:
        sys.exit(done.stdout)
