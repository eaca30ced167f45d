"""A run with a known verdict. The tests take those marked `quick`, and the benchmark all."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from epochbench import locations

HERE = Path(__file__).parent
WEAK = {"batch_mode": "per-device"}
Z1, Z2, Z3 = (f"deepspeed_zero{stage}" for stage in "123")


@dataclass
class Run:
    verdict: str
    workload: str
    strategy: str  # an engine, after any classes of strategies.py
    says: str | None  # a pattern for its reason or a remark. None: a right run has no remark
    quick: bool
    settings: dict = field(default_factory=dict)

    def __str__(self):
        return " ".join([self.workload, self.strategy, *map(str, self.settings.values())])

    def write(self, folder):
        """Returns the model and the strategy, as the options name them."""
        model, strategy = folder / "net.py", folder / "changed.py"
        modules = [Path(shutil.copy(path, folder)).stem for path in HERE.glob("*workloads.py")]
        imports = "".join(f"from {module} import *\n" for module in sorted(modules))
        model.write_text(f"{imports}workload = {self.workload}\n")
        *changes, engine = self.strategy.split()
        if not changes:
            return str(model), engine
        texts = (
            path.read_text()
            for path in (HERE / "strategies.py", locations.STRATEGIES / f"{engine}.py")
        )
        strategy.write_text(
            "\n".join([*texts, f"class strategy({', '.join(changes)}, strategy): ..."])
        )
        return str(model), str(strategy)


def _of(verdict):
    return lambda workload, strategy, says=None, quick=False, **settings: Run(
        verdict, workload, strategy, says, quick, settings
    )


wrong, right, approximate, unsure = map(_of, ["wrong", "verified", "approximate", "not verified"])
refused = _of("crashed")  # the engine cannot run it, and one line says why
