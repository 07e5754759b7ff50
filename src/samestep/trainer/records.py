"""What a fit notes of each batch: its row of the history, and the time that it took."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from samestep.data.step import Step
from samestep.errors import Diverged
from samestep.reporting.history import History, TrainedBatch
from samestep.resume.state import TrainingState
from samestep.state.internals import logs
from samestep.system import dtensors, heartbeat
from samestep.system.devices.ranks import Ranks
from samestep.trainer.losses import Losses, has_loss_scale

if TYPE_CHECKING:
    from samestep.trainer.trainer import ExactTrainer

_ADVICE = "No checkpoint holds that step. Look at those samples, or lower optimizer.lr."


class Records:
    def __init__(self, trainer: "ExactTrainer", history: History, state: TrainingState) -> None:
        self.trainer, self.history, self.state = trainer, history, state
        self.losses = Losses(history.record)
        self.losses.are_scaled = has_loss_scale(trainer)
        self._logged: dict[str, Tensor] = {}  # the latest of `logs.logged_by_step`
        self.start_clock()

    def start_clock(self) -> None:
        """After anything that is no training, such as a save."""
        self._began = time.monotonic()

    def before_batch(self, step: Step, samples: dict[str, np.ndarray]) -> None:
        trainer = self.trainer
        lr = next((group.get("lr") for each in trainer.optimizers for group in each.param_groups), None)
        self._batch = TrainedBatch(trainer.global_step, step.epoch, step.batch, samples, float(lr or 0))
        self._batch.traced = step.traced
        self.history.step = heartbeat.own.step = trainer.global_step

    def after_batch(self, outputs: dict[str, Any] | None, ends_step: bool) -> None:
        # A `Task` returns "terms". Any other module returns a loss, or nothing.
        outputs = outputs or {}
        terms = outputs.get("terms", {"loss": outputs["loss"]} if "loss" in outputs else {})
        self._batch.ends_step = ends_step
        self.losses.add(self._batch, terms, self.newly_logged())
        self.state.samples += sum(map(len, self._batch.samples.values()))
        self.state.seconds += time.monotonic() - self._began
        self.start_clock()

    def newly_logged(self) -> dict[str, Tensor]:
        """Lightning would pass on what `self.log` has only every `log_every_n_steps`."""
        if self.history.folder is None:
            return {}
        earlier, self._logged = self._logged, logs.logged_by_step(self.trainer)
        self.history.stepwise.update(self._logged)
        return {name: value for name, value in self._logged.items() if value is not earlier.get(name)}

    def require_finite_losses(self, ranks: Ranks) -> None:
        self.losses.read(wait=True)
        for message, step in ranks.all_gather((self.losses.diverged, self.losses.diverged_at)):
            if message:
                raise Diverged(f"{message}\n{_ADVICE}", step)

    def require_finite_weights(self) -> None:
        """A gradient can be infinite where the loss is not."""
        model = self.trainer.lightning_module
        tensors = list(model.named_parameters())
        # A loss scaler skips the update, and not BatchNorm's. Other buffers, such as masks, may be infinite.
        if self.losses.are_scaled:
            tensors += [
                each for each in model.named_buffers() if each[0].endswith(("running_mean", "running_var"))
            ]
        for name, value in tensors:
            own = dtensors.local(value)
            # A sum is quicker, but may overflow.
            if not (is_lazy(own) or own.detach().sum().isfinite() or own.isfinite().all()):
                step = self.trainer.global_step - 1
                raise Diverged(f"{name} is not finite after step {step}. {_ADVICE}", step)
