"""Imports Fabric in an agent without Lightning's Trainer and torchmetrics.

Those bring in transformers, torchvision, SciPy and Matplotlib, and take as long as torch itself.
A user's file that needs them still gets them, whole.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_LIGHTNING_EXPORTS = {
    "Callback", "Fabric", "LightningDataModule", "LightningModule", "Trainer", "pytorch",
    "seed_everything", "__all__",
}  # fmt: skip


def _register_without_running(name: str) -> ModuleType | None:
    """Skips the package's `__init__`. None if the package is imported already, or not installed."""
    if name in sys.modules:
        return None
    spec = find_spec(name)
    if spec is None:
        return None
    return sys.modules.setdefault(name, module_from_spec(spec))


def _load_whole_lightning(name: str) -> Any:
    is_being_imported = f"lightning.{name}" in sys.modules
    if name not in _LIGHTNING_EXPORTS or is_being_imported:
        raise AttributeError(f"module 'lightning' has no attribute {name!r}")
    package: Any = sys.modules["lightning"]
    del package.__getattr__
    package.__spec__.loader.exec_module(package)
    return getattr(package, name)


def _import() -> None:
    lightning = _register_without_running("lightning")
    if lightning:
        version = import_module("lightning.__version__").version
        vars(lightning).update(__getattr__=_load_whole_lightning, __version__=version)
    metrics = _register_without_running("torchmetrics")  # Fabric only asks for its version
    try:
        import_module("lightning.fabric")
    finally:
        if metrics:
            del sys.modules["torchmetrics"]


_import()
