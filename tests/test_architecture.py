"""Rules of the code's layout that the import linter cannot express."""

import re
import tomllib

import pytest
from support.machine import ROOT

SOURCES = [*ROOT.glob("epochbench/**/*.py"), *ROOT.glob("strategies/*.py")]
IN_A_RANK = [path for path in SOURCES if {"worker", "engines"} & set(path.relative_to(ROOT).parts)]
ASKS_WHICH_DEVICE = re.compile(
    r"""torch\.(cuda|backends)\.|\.is_cuda\b|["']cuda["']|[=!]= ["']cpu["']|device\.type [=!]="""
)
# An import or an attribute with a leading underscore, and what is private without one.
PRIVATE = re.compile(
    r"^ *from [\w.]*(\._\w| import _)"
    r"|(?<!\bself)(?<!\bcls)(?<!super\(\))\._(?!_\w+__\b|(fields|asdict|replace|exit)\b)\w"
    r"|import deepspeed\.|from deepspeed\.runtime|deepspeed\.(runtime|ops)|distributed_c10d"
    r"|pytest_benchmark\.(stats|storage|utils)|funcargs|workerinput|_forward_module"
)
PRIVATE_FILES = {
    "torch_private": "torch",
    "fabric_private": "lightning",
    "deepspeed_private": "deepspeed",
    "pytest_private": "pytest",
    "benchmark_private": "pytest-benchmark",
}


def matching(pattern, paths):
    lines = ((path, line) for path in paths for line in path.read_text().splitlines())
    return [f"{path.name}: {line.strip()}" for path, line in lines if pattern.search(line)]


def test_only_the_accelerator_asks_which_device_a_rank_has():
    assert IN_A_RANK
    assert matching(ASKS_WHICH_DEVICE, IN_A_RANK) == []


def test_a_librarys_private_parts_are_used_in_its_own_file_alone():
    # That one writes code for users, which names torch's checkpoint wrapper.
    others = [path for path in SOURCES if path.stem not in (*PRIVATE_FILES, "setup_code")]
    assert matching(PRIVATE, others) == []


@pytest.mark.parametrize(("stem", "library"), PRIVATE_FILES.items())
def test_each_such_file_names_the_oldest_release_that_we_allow(stem, library):
    """`make test-oldest` runs on that release."""
    (path,) = (path for path in SOURCES if path.stem == stem)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = dict(need.split(">=") for need in needs)[library]
    assert f"Tested from {library} {oldest}." in path.read_text()
    assert matching(PRIVATE, [path])
