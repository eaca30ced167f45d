"""Rules of the code's layout that the import linter cannot express."""

import ast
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
    r"|(?<!\bself)(?<!\bcls)(?<!super\(\))\._(?!_\w+__\b|(fields|asdict|replace|exit|current_frames)\b)\w"
    r"|import deepspeed\.|from deepspeed\.runtime|deepspeed\.(runtime|ops)|distributed_c10d"
    r"|pytest_benchmark\.(stats|storage|utils)|funcargs|workerinput|_forward_module"
)
PRIVATE_FILES = {
    "torch_private": "torch",
    "fabric_private": "lightning",
    "deepspeed_private": "deepspeed",
    "transformers_private": "transformers",
    "pytest_private": "pytest",
    "benchmark_private": "pytest-benchmark",
}

# Modules and functions that unpickle, in Python, torch, Fabric, Accelerate and Horovod.
UNPICKLES = re.compile(
    r"(_|c|cloud)?[pP]ickle|dill|joblib|marshal|shelve|rpc|allow_pickle|broadcast_optimizer_state"
    r"|\w*(gather|scatter|broadcast|send|recv)_object\w*"
)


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


def unpickling(code):
    """The lines that may unpickle something."""
    return sorted({node.lineno for node in ast.walk(ast.parse(code)) if may_unpickle(node)})


def may_unpickle(node):
    match node:
        case ast.Call(func=ast.Attribute(attr="broadcast", value=owner)):
            # Only these take a tensor. Fabric's and its strategies' take any object.
            return ast.unparse(owner) not in ("dist", "torch.distributed", "self._gloo")
        case ast.Call() if re.search(r"(torch|fabric)\.load$", ast.unparse(node.func)):
            return "weights_only=True" not in map(ast.unparse, node.keywords)
        case ast.ImportFrom(module="torch") if "load" in (alias.name for alias in node.names):
            return True
        case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return any(map(UNPICKLES.fullmatch, name.split(".")))
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return bool(UNPICKLES.fullmatch(name))
    return False


def test_nothing_is_unpickled():
    """Anyone who reaches a rank's port can send it bytes, and a pickle runs code."""
    paths = [*SOURCES, *ROOT.glob("models/*.py"), *ROOT.glob("examples/*.py")]
    found = [f"{path}:{line}" for path in paths for line in unpickling(path.read_text())]
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "import pickle",
        "from pickle import loads",
        "import cloudpickle as codec",
        "import torch.distributed.rpc",
        "from torch.distributed import all_gather_object",
        "dist.broadcast_object_list(objects)",
        "dist.recv_object_list(objects)",
        "hvd.allgather_object(value)",
        "hvd.broadcast_optimizer_state(optimizer, 0)",
        "self.fabric.broadcast(value)",
        "torch.load(received)",
        "torch.load(received, weights_only=False)",
        "from torch import load",
        "np.load(received, allow_pickle=True)",
    ],
)
def test_each_way_to_unpickle_is_found(code):
    assert unpickling(code) == [1]
