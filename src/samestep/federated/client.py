"""A client: it trains and scores its own data with Lightning, and keeps what is private on its own disk.

A request says which of the client's saved rounds to start from. So a round that was cut short, or whose reply
was lost, leaves no mark, and asking again gives the same reply.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from torch import Tensor

from samestep.data.keys import reseed
from samestep.data.module import DataModule
from samestep.data.splits import Data
from samestep.errors import RunError, Stopped, UserError
from samestep.federated.messages import Message, Tensors
from samestep.federated.settings import Settings
from samestep.resume import internals, signals, store
from samestep.resume.store import Checkpoint
from samestep.task import Task


@dataclass
class Client:
    model: Any  # a `Task` with `score_sums` and `loss_metric`
    data: Data
    settings: Settings
    datamodule: Callable[..., DataModule]  # takes `train=` or `test=`
    trainer: Callable[..., Trainer]  # takes the callbacks, and options of `Trainer`
    folder: Callable[[str], Path]  # takes the study's id
    limits: dict[str, Any]  # of the `trainer` group
    introduction: dict[str, Any]  # what the server should know before it starts
    export: Callable[[Path, str], str]  # saves the model for eval.py and predict.py, and returns its digest

    def __post_init__(self) -> None:
        self._initial = {name: value.clone() for name, value in self.model.state_dict().items()}
        for prefix in self.model.private:
            if not any(name.startswith(prefix) for name in self._initial):
                raise UserError(f"{type(self.model).__name__}.private names {prefix!r}, which is no tensor.")
        public = [name for name in self._initial if not name.startswith(tuple(self.model.private))]
        self._shared = public if self.settings.exchange else []

    def handle(self, request: Message) -> Message:
        if request.info.get("as", self.introduction["digest"]) != self.introduction["digest"]:
            raise RunError("Its data or settings have changed since the study began. Restore them.")
        actions = {"describe": self.describe, "train": self.train, "score": self.score, "keep": self.keep}
        return actions[request.info["do"]](request)

    def describe(self, request: Message) -> Message:
        info = {"samples": self.samples, "members": len(self.data.train.members), **self.introduction}
        info["learns"] = any(parameter.requires_grad for parameter in self.model.parameters())
        info["splits"] = [split for split in ("val", "test") if getattr(self.data, split) is not None]
        return Message(info, {name: self._initial[name] for name in self._shared})

    def train(self, request: Message) -> Message:
        """Local epochs from the server's shared weights. The losses are those before averaging."""
        before, number, cap = self._restore(request), request.info["round"], self.limits["max_steps"]
        epochs = self.settings.local_epochs
        watch = _Round((number - 1) * epochs)
        steps_left = max(cap - before["steps"], 1) if cap > 0 else -1
        trainer = self.trainer([watch], max_epochs=epochs, max_steps=steps_left, limit_val_batches=0)
        if before["loss_scale"]:  # or each round would skip its first steps to find the scale again
            trainer.precision_plugin.load_state_dict(before["loss_scale"])
        with self._continuing(before["optimizer"], watch.first_epoch), self._proximal():
            trainer.fit(self.model, datamodule=self._module(train=self.data.train))
        weights = self.model.state_dict()
        loss = float(watch.total / watch.rows)
        if not (math.isfinite(loss) and all(value.isfinite().all() for value in weights.values())):
            raise RunError(f"Its loss is {loss}, or a weight is not finite. Lower optimizer.lr.")
        state = {
            "private": {name: value for name, value in weights.items() if name not in self._shared},
            "optimizer": {} if self.settings.reset_optimizer else trainer.optimizers[0].state_dict()["state"],
            "loss_scale": trainer.precision_plugin.state_dict(),
            "steps": before["steps"] + trainer.global_step,
        }
        store.write(self._path(request, number), state)
        needed = {self._path(request, kept) for kept in (number, *request.info["needed"])}
        for old in set(self._path(request, number).parent.glob("round-*.ckpt")) - needed:
            old.unlink()

        info = {
            "samples": self.samples,
            "lr": watch.rate,
            "train_loss": loss,
            "done": 0 < cap <= state["steps"],
        }
        for split in ("val", "test"):
            scores = scores_or_nothing(self.model.score_sums, self._sums(split))
            info[f"{split}_loss"] = scores.get(self.model.loss_metric)
        return Message(info, {name: weights[name].clone() for name in self._shared})

    def score(self, request: Message) -> Message:
        self._restore(request)
        return Message({}, self._sums(request.info["split"]))

    def keep(self, request: Message) -> Message:
        self._restore(request)
        name = "best" if request.info["best"] else "last"
        return Message({"digest": self.export(self.folder(request.info["study"]), name)})

    @property
    def samples(self) -> int:
        return len(self.data.train) * len(self.data.train.members)

    def _restore(self, request: Message) -> Checkpoint:
        """Join the request's shared weights with the private ones of the round that it names."""
        state: Checkpoint = {"private": {}, "optimizer": {}, "loss_scale": {}, "steps": 0}
        if number := request.info["private_round"]:
            if not (path := self._path(request, number)).exists():
                raise UserError(f"{path} is gone. Restore it, or start the study anew with resume=never.")
            state = store.read(path)
        shared = {name: request.tensors[name] for name in self._shared}
        self.model.load_state_dict(self._initial | state["private"] | shared)
        return state

    def _path(self, request: Message, number: int) -> Path:
        return self.folder(request.info["study"]) / f"round-{number:d}.ckpt"

    def _module(self, **splits: Any) -> DataModule:
        module: Any = self.datamodule(**splits)
        module.prepare_data()
        # Around this hook, if it is overridden, Lightning waits for all ranks. They have other clients.
        module.prepare_data = MethodType(LightningDataModule.prepare_data, module)
        return module

    def _sums(self, split: str) -> Tensors:
        """The rows of `evaluate` added up to one, which is all that the server learns of the samples."""
        dataset, limit = getattr(self.data, split), self.limits[f"limit_{split}_batches"]
        if dataset is None or limit == 0:
            return {}
        trainer = self.trainer([_Stoppable()], limit_predict_batches=limit)
        batches: Any = trainer.predict(self.model, datamodule=self._module(test=dataset))
        names = [name for name in batches[0] if name != "index"]
        return {name: torch.cat([rows[name] for rows in batches]).sum(0, keepdim=True) for name in names}

    @contextmanager
    def _continuing(self, moments: dict[int, Any], epoch: int) -> Iterator[None]:
        """Give a new optimiser the old one's state, and move the schedule on to this round."""
        configure = self.model.optimizers_for

        def continued(task: Task) -> Any:
            made = configure(task)
            optimizer = made["optimizer"] if isinstance(made, dict) else made
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            if isinstance(made, dict):
                schedule, trainer = made["lr_scheduler"], task.trainer
                trainer.fit_loop.setup_data()
                steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
                with warnings.catch_warnings(action="ignore"):  # about steps before the optimiser's first
                    for _ in range(epoch * (steps if schedule["interval"] == "step" else 1)):
                        schedule["scheduler"].step()
            return made

        self.model.optimizers_for = continued
        try:
            yield
        finally:
            self.model.optimizers_for = configure

    @contextmanager
    def _proximal(self) -> Iterator[None]:
        """FedProx: add mu / 2 times the squared distance of the shared parameters from the round's start."""
        model, loss, mu = self.model, self.model.loss, self.settings.mu
        start = {
            name: value.detach().clone() for name, value in model.named_parameters() if name in self._shared
        }

        def pulled(batch: Any) -> dict[str, Tensor]:
            terms = loss(batch)
            own = terms["loss"] if isinstance(terms, dict) else terms
            start.update({name: value.to(model.device) for name, value in start.items()})
            distance = sum(
                (model.get_parameter(name) - value).square().sum() for name, value in start.items()
            )
            return {"loss": own + mu / 2 * distance, "own": own}

        model.loss = pulled if mu else loss
        try:
            yield
        finally:
            model.loss = loss


def scores_or_nothing(score: Callable[[Tensors], dict[str, float]], sums: Tensors) -> dict[str, float]:
    """One client may have no valid label in a split, as long as another has."""
    try:
        return score(sums) if sums else {}
    except UserError:
        return {}


class _Stoppable(Callback):
    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.take_over(trainer)

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        if number := signals.requested():
            raise Stopped(number)

    on_train_batch_start = on_predict_batch_start


class _Round(_Stoppable):
    """Numbers the epochs through all rounds, as central training would, and averages the loss."""

    def __init__(self, first_epoch: int) -> None:
        self.first_epoch, self.rows, self.rate = first_epoch, 0, 0.0
        self.total: Any = 0.0
        self.loader: Any = None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        loader: Any = trainer.train_dataloader
        loader.position = lambda: (self.first_epoch + trainer.current_epoch, 0)
        self.loader = loader
        self.rate = float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        reseed(*self.loader.key, "epoch", self.first_epoch + trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, *_: Any) -> None:
        rows = sum(rows.total for rows in self.loader.step.rows.values())
        self.total += rows * outputs["terms"].get("own", outputs["terms"]["loss"])
        self.rows += rows
