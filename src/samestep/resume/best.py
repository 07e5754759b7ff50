"""Which validation has been the best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samestep.errors import UserError


@dataclass
class Best:
    metric: str
    mode: str  # "min" or "max"
    score: float | None = None
    step: int | None = None

    def improves(self, metrics: Mapping[str, Any], step: int) -> bool:
        """Whether this validation is the new best, which is then recorded. An equal score does not count."""
        if self.metric not in metrics:
            known = ", ".join(name.removeprefix("val/") for name in metrics if not name.startswith("train/"))
            raise UserError(
                f"best.metric={self.metric.removeprefix('val/')} is not among the metrics: {known}."
            )
        score = float(metrics[self.metric])
        sign = 1 if self.mode == "max" else -1
        if math.isnan(score) or (self.score is not None and sign * score <= sign * self.score):
            return False
        self.score, self.step = score, step
        return True
