"""Imports Fabric in an agent without Lightning's Trainer and torchmetrics.

Those bring in transformers, torchvision, SciPy and Matplotlib, and take as long as torch itself.
A user's file that needs them still gets them, whole.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_OF_LIGHTNING = {"Callback", "Fabric", "LightningDataModule", "LightningModule", "Trainer"}
_OF_LIGHTNING |= {"pytorch", "seed_everything", "__all__"}


def _unopened(name: str) -> ModuleType | None:
    """Puts a package in place without running its `__init__`. None if it is there, or nowhere."""
    if name in sys.modules or not (spec := find_spec(name)):
        return None
    return sys.modules.setdefault(name, module_from_spec(spec))


def _open_lightning(name: str) -> Any:
    if name not in _OF_LIGHTNING or f"lightning.{name}" in sys.modules:  # that is being imported
        raise AttributeError(f"module 'lightning' has no attribute {name!r}")
    package: Any = sys.modules["lightning"]
    del package.__getattr__
    package.__spec__.loader.exec_module(package)
    return getattr(package, name)


def _import() -> None:
    if lightning := _unopened("lightning"):
        version = import_module("lightning.__version__").version
        vars(lightning).update(__getattr__=_open_lightning, __version__=version)
    metrics = _unopened("torchmetrics")  # Fabric only asks for its version
    try:
        import_module("lightning.fabric")
    finally:
        if metrics:
            del sys.modules["torchmetrics"]


_import()
