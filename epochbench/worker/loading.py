"""Runs a model file or a strategy file, built-in or a user's, and takes what it defines."""

import dataclasses
import importlib.util
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from epochbench import files, locations
from epochbench.accelerator import gpus, host_random
from epochbench.errors import InputError
from epochbench.workload import Context, Workload

if TYPE_CHECKING:
    from epochbench.engines.strategy import Strategy

_CALLABLES = (
    "model", "dataset", "loss", "optimizer", "schedule", "collate", "fetch", "blocks",
    "parameter_group", "after_step", "tokens", "eval_dataset", "evaluate",
)  # fmt: skip
_IMPORTED_BEFORE: set[str] = set()  # the modules that were there when the first file was loaded


def seed_everything(seed: int) -> None:
    """Faster than torch.manual_seed, which formats the stack for each kind of absent device."""
    host_random.seed(seed)
    gpus.seed(seed)


@contextmanager
def blaming(path: Path, doing: str) -> Iterator[None]:
    """Report an exception as the fault of this file, with the file's line that raised it."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frame = last_frame_in(path, error)
        where = f", line {frame.lineno}," if frame else ""
        source = f"\n    {frame.line}" if frame else ""
        raise InputError(
            f"{path}{where} raised {type(error).__name__} while {doing}: {error}{source}"
        ) from error


def last_frame_in(path: Path, error: BaseException) -> traceback.FrameSummary | None:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if frame.filename == str(path)), None)


def load_workload(path: Path, context: Context) -> Workload:
    return workload_of(load(path), context)


def workload_of(module: ModuleType, context: Context) -> Workload:
    path = Path(module.__file__ or "")
    workload = getattr(module, "workload", None)
    if callable(workload):
        with blaming(path, "calling workload(context)"):
            workload = workload(context)
    if not isinstance(workload, Workload):
        raise InputError(
            f"{path} defines no workload. Add `workload = Workload(model=..., dataset=..., "
            "loss=..., batch_size=...)`, with `from epochbench import Workload`."
        )
    for field in dataclasses.fields(workload):
        value = getattr(workload, field.name)
        if field.name in _CALLABLES and value is not field.default:
            _require_function(path, field.name, value)
    if bool(workload.eval_dataset) != bool(workload.evaluate):
        raise InputError(f"{path} sets only one of eval_dataset and evaluate. Set both.")
    if not isinstance(workload.tp_plan, Mapping | None):
        raise InputError(f'{path}: tp_plan must be a dict, such as {{"layers.*.up": "colwise"}}.')
    return workload


def _require_function(path: Path, name: str, value: object) -> None:
    if not callable(value) or isinstance(value, torch.nn.Module):
        example = "lambda model, batch: ..." if name == "loss" else "lambda: ..."
        hint = f" Write `{name}={example}`." if name in ("model", "dataset", "loss") else ""
        raise InputError(f"{path}: {name} must be a function, not a {type(value).__name__}.{hint}")


def own_modules() -> dict[str, Path]:
    """The user's modules that files loaded here have imported: not installed, nor built in."""
    paths = {name: file_of(sys.modules[name]) for name in sys.modules.keys() - _IMPORTED_BEFORE}
    return {name: Path(file) for name, file in paths.items() if locations.is_users(file)}


def forget_own_modules() -> None:
    """So that the next file imports them anew."""
    for name in own_modules():
        del sys.modules[name]


def libraries_since(before: set[str]) -> tuple[str, ...]:
    """The installed modules that a file brought in, if a process can still fork after them."""
    if gpus.is_started() or threading.active_count() > 1:
        return ()
    return tuple(
        name
        for name, module in list(sys.modules.items())
        if name not in before
        and not name.startswith("_epochbench_")
        and (name.startswith("epochbench.") or "-packages/" in file_of(module))
    )


def file_of(module: object) -> str:
    # Not getattr: lazy modules answer it by importing.
    return str(getattr(module, "__dict__", {}).get("__file__"))


def load_strategy(path: Path) -> type["Strategy"]:
    from epochbench.engines.strategy import Strategy  # imports Fabric, which a script does not need

    strategy = getattr(load(path), "strategy", None)
    if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
        raise InputError(
            f"{path} defines no strategy. Add `strategy = YourClass`, for a subclass of "
            "epochbench.engines.strategy.Strategy."
        )
    return strategy


class _TextLoader(SourceFileLoader):
    """Reads UTF-16 too, and keeps no bytecode, which could outlive a quick edit of the file."""

    def get_code(self, fullname: str | None) -> object:  # type: ignore[override]
        return compile(files.read_python(Path(self.path)), self.path, "exec", dont_inherit=True)


def load(path: Path) -> ModuleType:
    if not _IMPORTED_BEFORE:
        _IMPORTED_BEFORE.update(sys.modules)
    # The built-in folders stay off the path, or strategies/horovod.py would hide Horovod.
    if path.parent not in (locations.MODELS, locations.STRATEGIES):
        sys.path.insert(0, str(path.parent))
    name = "_epochbench_" + re.sub(r"\W", "_", f"{path.parent.name}_{path.stem}")
    spec = importlib.util.spec_from_file_location(name, path, loader=_TextLoader(name, str(path)))
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.argv = [str(path)]  # for files that parse their own arguments
    seed_everything(0)  # data drawn at the top of the file must be the same in every process
    with blaming(path, "being imported"):
        spec.loader.exec_module(module)
    return module
