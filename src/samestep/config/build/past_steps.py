"""A loader that stands at a given step of an earlier run, without a Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from samestep.config.build.data import build_sources, prepare, reloading
from samestep.config.build.model import Description
from samestep.config.build.optimizer import batches_per_epoch
from samestep.config.job import Job, Result
from samestep.data.loader import Loader, Place
from samestep.data.splits import Data
from samestep.errors import UserError
from samestep.resume import cursors
from samestep.resume.state import TrainingState
from samestep.system.devices.virtual import VirtualDevices
from samestep.task import Task

_TRAINER = ("accumulate_grad_batches", "limit_train_batches", "overfit_batches", "max_epochs", "max_steps")


@dataclass
class _Place:
    epoch: int = 0
    batch: int = 0
    step: int = 0
    streams: dict[str, Any] = field(default_factory=dict)


class PastSteps:
    """`job` has the run's data and sampler. `result` is its result.json, which may know more than the checkpoint."""

    def __init__(
        self, job: Job, data: Data, model: Task, saved: Description, state: TrainingState, result: Result
    ) -> None:
        stored, self.state, self.result = saved.config, state, result
        assert saved.settings
        trainer = {
            key: stored["trainer"].get(key, 0) for key in (*_TRAINER, "reload_dataloaders_every_n_epochs")
        }
        self.job = job.changed(
            loader=stored["loader"], combine=stored["combine"], trainer=trainer, best={"split": None}
        )
        factor = saved.settings["loader.batch_size"] // stored["loader"]["batch_size"]
        self.stored, self.sources = stored, build_sources(self.job, data, factor)
        self.reload = reloading(self.job, data, factor)
        self.normalises = any(hasattr(layer, "running_mean") for layer in model.modules())
        prepare(self.sources)

    def batches_of(self, step: int, traced: dict[str, Any] | None) -> Iterator[Loader]:
        """The loader, once at each batch of this step. `traced` is the step's first line in the trace."""
        trainer, place = self.job.settings.trainer, self._start(step, traced)
        loader, every = None, trainer.reload_dataloaders_every_n_epochs
        if 0 <= trainer.max_steps <= step:
            raise UserError(f"step={step} is beyond the run, whose last step is {trainer.max_steps - 1}.")
        while not (trainer.max_epochs is not None and 0 <= trainer.max_epochs <= place.epoch):
            if loader is None or (every and place.epoch % every == 0):
                loader = self._loader(step, place, made_in=place.epoch - place.epoch % every if every else 0)
            loader.plan_epoch(place.epoch)
            is_streamed, accumulate = loader.combination.is_streamed, trainer.accumulate_grad_batches
            length = batches_per_epoch(trainer, None if is_streamed else len(loader)) or math.inf
            if not is_streamed:  # a plan needs no reading
                skipped = min(step - place.step, math.ceil((length - place.batch) / accumulate))
                place.step, place.batch = place.step + skipped, place.batch + skipped * accumulate
            loader.start = Place(place.epoch, place.batch, place.streams, self.state.streams_as_earlier)
            try:
                for batch, _ in zip(
                    count(place.batch + 1), loader if place.batch < length else (), strict=False
                ):
                    if place.step == step:
                        yield loader
                    place.streams = loader.step.cursors
                    is_last = batch == length or loader.step.is_last
                    place.step += is_last or batch % accumulate == 0
                    if place.step > step:
                        return
                    if is_last:
                        break
            finally:
                loader.close()
            place.epoch, place.batch = place.epoch + 1, 0
        raise UserError(f"step={step} is beyond the run, whose last step is {place.step - 1}.")

    def _start(self, step: int, traced: dict[str, Any] | None) -> _Place:
        """The latest known place that is not beyond the step. A stream has to be read from there."""
        at = self.state.position
        assert self.sources.train and at
        places, accumulate = [_Place()], self.job.settings.trainer.accumulate_grad_batches
        if at.step <= step and at.batch % accumulate == 0 and at.batch != self.state.batches:
            places.append(_Place(at.epoch, at.batch, at.step, cursors.decoded(self.state.cursors)))
        if traced and self.sources.train.is_streamed:
            feeds = cursors.decoded(self.state.cursors).get("feeds", {}).values()
            if not any(
                any(feed.get("changes", {}).values()) for feed in feeds
            ):  # or an epoch rests on those before
                places.append(_Place(traced["epoch"], 0, step - traced["batch"] // accumulate))
        elif traced:
            places.append(_Place(traced["epoch"], traced["batch"], step))
        return max(places, key=lambda place: place.step)

    def _loader(self, step: int, place: _Place, made_in: int) -> Loader:
        settings, sources = self.job.settings, self.reload(made_in) if made_in else self.sources
        assert sources.train
        loader = Loader(
            sources.train,
            (settings.seed, "train"),
            self._devices(step),
            num_workers=0,
            replace_bad=settings.loader.on_bad_sample == "replace",
            repeat_first_epoch=bool(settings.trainer.overfit_batches),
        )
        loader.needs_pairs = self.normalises
        loader.catch_up(range(made_in, place.epoch))
        return loader

    def _devices(self, step: int) -> VirtualDevices:
        """Each collates its rows on its own, so their number at that step matters."""
        record = self.state.devices
        changes = [each for each in self.result.get("device_changes", record.changes) if step < each["step"]]
        count = (
            changes[0]["virtual_devices"][0]
            if changes
            else self.result.get("virtual_devices") or record.count
        )
        return VirtualDevices(count=(count or self.state.world_size) if record.split else 1)
