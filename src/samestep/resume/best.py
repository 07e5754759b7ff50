"""Which validation has been the best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

from pytorch_lightning import Callback, LightningModule, Trainer

from samestep.errors import UserError
from samestep.system.devices.ranks import Ranks


@dataclass
class Best:
    metric: str
    mode: str  # "min" or "max"
    score: float | None = None
    step: int | None = None

    def improves(self, metrics: Mapping[str, SupportsFloat], step: int) -> bool:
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

    def ranking(self, earlier: list[dict[str, Any]], score: float, step: int) -> list[dict[str, Any]]:
        """The `earlier` validations and this one, the best first. Of several at one step, the best stands for all."""
        sign, by_step = -1 if self.mode == "max" else 1, dict[int, Any]()
        entries = earlier if math.isnan(score) else [*earlier, {"step": step, "score": score}]
        for entry in sorted(entries, key=lambda entry: sign * entry["score"]):
            by_step.setdefault(entry["step"], entry)
        return list(by_step.values())


class ValidationNames(Callback):
    """What validation passes to `self.log` as `f1` or `val_f1` can be chosen on as `val/f1`, like the scores.

    All ranks get rank zero's values, since they must agree on the best checkpoint and on stopping.
    """

    only_observes = True

    def __init__(self, monitor: str) -> None:
        self.monitor = monitor

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        new = {name: value.cpu() for name, value in metrics.items() if value is not self._before.get(name)}
        new = Ranks(trainer.global_rank, trainer.world_size).broadcast(new)
        if (named := self.monitor.replace("val/", "val_", 1)) in new:
            new.setdefault(self.monitor, new[named])
        metrics.update(
            {f"val/{name}": value for name, value in new.items() if not name.startswith("val/")} | new
        )
