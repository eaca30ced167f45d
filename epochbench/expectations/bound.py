"""A range that a figure must lie in, which knows where it came from."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Bound:
    figure: str
    source: str
    unit: str = ""
    least: float = -math.inf
    most: float = math.inf

    def __contains__(self, value: float | None) -> bool:
        return value is not None and math.isfinite(value) and self.least <= value <= self.most

    def explain(self, value: float | None) -> str:
        """Why `value` is not within the bound."""
        limits = {"at least": self.least, "at most": self.most}
        wanted = [f"{word} {x:.4g}{self.unit}" for word, x in limits.items() if math.isfinite(x)]
        found = "unknown" if value is None else f"{value:.4g}{self.unit}"
        must = " and ".join(wanted) or "finite"
        return f"{self.figure} is {found}, and must be {must} ({self.source})"


class _Unbounded(Bound):
    def __contains__(self, value: float | None) -> bool:
        return True


NOT_ASSERTED = _Unbounded(figure="nothing", source="not asserted for this case")
