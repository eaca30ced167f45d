"""Where our own models, strategies, suite and manual are: in the wheel, or in a checkout."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
MODELS = ROOT / "models"
STRATEGIES = ROOT / "strategies"
ENGINES = _PACKAGE / "engines"
MANUAL = ROOT / "README.md"
_LIBRARIES = f"{Path(os.__file__).parent}/", f"{_PACKAGE}/"


def is_users(file: str) -> bool:
    """Whether a module's file is neither installed, nor ours."""
    return file.startswith("/") and not file.startswith(_LIBRARIES) and "-packages/" not in file
