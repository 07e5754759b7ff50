"""A client: it trains and scores its own data with Lightning, and keeps what is private on its own disk.

A request says which of the client's saved rounds to start from. So a round that was cut short, or whose reply
was lost, leaves no mark, and asking again gives the same reply.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from torch import Tensor

from samestep import schedules
from samestep.config.build import devices, meta
from samestep.config.build.data import build_datamodule, evaluation_sources, training_sources
from samestep.config.build.model import build_model, learns, load_weights
from samestep.config.build.optimizer import batches_per_epoch, build_optimizer, build_schedule
from samestep.config.build.trainer import build_callbacks, build_trainer
from samestep.config.job import Job
from samestep.data.module import Sources
from samestep.data.splits import Data
from samestep.errors import RunError, UserError
from samestep.federated.messages import Message, Tensors
from samestep.federated.settings import FederationSettings
from samestep.reporting.history import History
from samestep.resume import archives, loading, store
from samestep.resume.state import TrainingState
from samestep.runs.identity import identifying_settings
from samestep.system import heartbeat
from samestep.system.checksums import short_digest
from samestep.system.devices.virtual import VirtualDevices
from samestep.system.files import delete, set_aside, write_json
from samestep.system.nodes import Config
from samestep.task import LossFunction
from samestep.trainer.losses import has_loss_scale
from samestep.trainer.trainer import Options

log = logging.getLogger(__name__)


@dataclass
class PrivateState:
    """What a client keeps from one round to the next, in `round-<number>.ckpt`."""

    private: Tensors = field(default_factory=dict)
    optimizer: dict[int, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    steps: int = 0


class Client:
    """`folder` gives its folder for a study's id. `about` is added to its introduction."""

    def __init__(
        self, job: Job, settings: FederationSettings, data: Data, folder: Callable[[str], Path], about: Config
    ) -> None:
        on_gpu = devices.accelerator(job.settings.trainer) == "cuda"
        alone: Config = {"devices": [torch.cuda.current_device()] if on_gpu else 1}
        alone |= {"num_nodes": 1, "use_distributed_sampler": True}
        self.job = job.changed(trainer=alone, loader={"per_device": False})
        self.settings, self.data, self.folder = settings, data, folder
        self.samples = len(data.train) * len(data.train.members)
        self.model: Any  # a `Task` that is `Federatable`
        self.model, self.description = build_model(self.job, data.facts)
        self._initialize()
        self._initial = {name: value.clone() for name, value in self.model.state_dict().items()}
        self._shared = [name for name in self._initial if settings.exchange and not self._is_private(name)]
        self._anchor: Tensors = {}  # FedProx: the shared parameters at the round's start
        if settings.mu:
            self.model.wrap_loss(self._with_proximal_term)

        identity = identifying_settings({"dataset": job.cfg["dataset"]}, data.fingerprint, len(data.train))
        # Of the notes, numbers stay private.
        notes = {key: note for key, note in data.notes.items() if isinstance(note, str)}
        self.introduction = about | {"data": short_digest(identity), "notes": notes}
        self.introduction["digest"] = short_digest(self.introduction)

    def _is_private(self, name: str) -> bool:
        return name.startswith(tuple(self.model.private))

    def _initialize(self) -> None:
        job, model, own = self.job, self.model, self.model.state_dict()
        if not hasattr(model, "private"):
            raise UserError(
                f"{type(model).__name__} does not say which tensors belong to a client alone, so all would be "
                "sent and averaged. Declare them, as in private = ('embedding',), or declare private = ()."
            )
        for prefix in model.private:
            if not any(name.startswith(prefix) for name in own):
                raise UserError(f"{type(model).__name__}.private names {prefix!r}, which is no tensor.")
        with meta.keeping_ties(model):
            model.initialize(self.data)  # also under init_from, which fills no private tensor
        if path := job.settings.init_from:
            # The file's private rows belong to other members, even if the shapes happen to fit.
            shared = {
                k: v for k, v in store.weights_in(loading.read(path)).items() if not self._is_private(k)
            }
            private = {k: v for k, v in model.state_dict().items() if self._is_private(k)}
            load_weights(model, path, shared | private)
            model.adapt(self.data)
        meta.require_filled(model)
        if learns(model):
            batches = batches_per_epoch(job.settings.trainer, len(training_sources(job, self.data.train)))
            if "monitor" in build_schedule(job, build_optimizer(job, model), batches):
                raise UserError(
                    f"{job.chosen('scheduler')} does not follow the round. Choose another schedule."
                )

    def handle(self, request: Message) -> Message:
        if request.info.get("as", self.introduction["digest"]) != self.introduction["digest"]:
            raise RunError("Its data or settings have changed since the study began. Restore them.")
        actions = {"describe": self.describe, "train": self.train, "score": self.score, "keep": self.keep}
        actions["check"] = self.check
        try:
            return actions[request.info["do"]](request)
        finally:
            heartbeat.rest()  # the next request may be a long time coming

    def describe(self, request: Message) -> Message:
        info = {"samples": self.samples, "members": len(self.data.train.members), **self.introduction}
        splits = [split for split in ("val", "test") if getattr(self.data, split) is not None]
        shared = {name: self._initial[name] for name in self._shared}
        return Message(info | {"learns": learns(self.model), "splits": splits}, shared)

    def check(self, request: Message) -> Message:
        """Whether it still has the saved round that the request names. It moves a damaged file aside."""
        path = self._path(request, number := request.info["private_round"])
        if path.exists():
            try:
                loading.verify(path)
            except archives.Damaged as error:
                log.warning("%s It is kept as %s.", error, set_aside(path).name)
        return Message({"has_it": number == 0 or path.exists()})

    def train(self, request: Message) -> Message:
        """Local epochs from the server's shared weights. The losses are those before averaging."""
        before, number, epochs = self._restore(request), request.info["round"], self.settings.local_epochs
        max_steps, this_round = self.job.settings.trainer.max_steps, _Round(before, (number - 1) * epochs)
        steps_left = max(max_steps - before.steps, 1) if max_steps > 0 else -1
        callbacks = [this_round, *build_callbacks(self.job)]
        earlier = Options(earlier_epochs=this_round.earlier_epochs, earlier_steps=before.steps)
        trainer = self._trainer(
            earlier, callbacks, max_epochs=epochs, max_steps=steps_left, limit_val_batches=0
        )
        self._anchor = {k: v.detach().clone() for k, v in self.model.named_parameters() if k in self._shared}
        sources = Sources(training_sources(self.job, self.data.train))
        trainer.fit(self.model, datamodule=self._datamodule(sources))

        weights, loss = self.model.state_dict(), float(this_round.loss_sum / this_round.rows)
        if not (math.isfinite(loss) and all(value.isfinite().all() for value in weights.values())):
            raise RunError(f"Its loss is {loss}, or a weight is not finite. Lower optimizer.lr.")
        after = PrivateState(
            private={name: value for name, value in weights.items() if name not in self._shared},
            optimizer={} if self.settings.reset_optimizer else trainer.optimizers[0].state_dict()["state"],
            loss_scale=trainer.precision_plugin.state_dict(),
            steps=before.steps + trainer.global_step,
        )
        archives.write(self._path(request, number), vars(after))
        needed = {self._path(request, kept) for kept in (number, *request.info["needed"])}
        # Only the rounds before this one, so that a file with a date for its number stays.
        rounds = {self._path(request, earlier) for earlier in range(number)}
        delete(rounds.intersection(self._path(request, number).parent.glob("round-*.ckpt")) - needed)

        info: dict[str, object] = {"samples": self.samples, "lr": this_round.lr, "train_loss": loss}
        info["done"] = 0 < max_steps <= after.steps
        for split in ("val", "test"):
            scores = scores_or_nothing(self.model.score_sums, self._sums(split))
            info[f"{split}_loss"] = scores.get(self.model.loss_metric)
        return Message(info, {name: weights[name].clone() for name in self._shared})

    def score(self, request: Message) -> Message:
        self._restore(request)
        return Message({}, self._sums(request.info["split"]))

    def keep(self, request: Message) -> Message:
        """Save the whole model for eval.py and predict.py, and reply with its digest."""
        self._restore(request)
        folder, weights = self.folder(request.info["study"]), self.model.state_dict()
        checkpoint = TrainingState(self.description.as_dict()).added_to({"state_dict": weights})
        archives.write(folder / ("best.ckpt" if request.info["best"] else "last.ckpt"), checkpoint)
        about = {"members": self.data.train.members, "notes": self.data.notes}
        write_json(folder / "client.json", store.plain(about))
        return Message({"digest": store.weights_sha256(weights)})

    def _restore(self, request: Message) -> PrivateState:
        """Join the request's shared weights with the private ones of the round that it names."""
        state = PrivateState()
        if number := request.info["private_round"]:
            if not (path := self._path(request, number)).exists():
                raise UserError(
                    f"{path} is gone or damaged. Restore it, or start the study anew with resume=never."
                )
            state = PrivateState(**loading.read(path))
        shared = {name: request.tensors[name] for name in self._shared}
        self.model.load_state_dict(self._initial | state.private | shared)
        return state

    def _path(self, request: Message, number: int) -> Path:
        return self.folder(request.info["study"]) / f"round-{number:d}.ckpt"

    def _trainer(self, options: Options, callbacks: list[Callback], **settings: object) -> Trainer:
        # A user's callback may ask for a logger, and this one writes nothing.
        return build_trainer(
            self.job.changed(trainer=settings), self.model, options, callbacks, [History()], alone=True
        )

    def _datamodule(self, sources: Sources) -> LightningDataModule:
        sources.prepare()
        return build_datamodule(self.job, sources, VirtualDevices())

    def _sums(self, split: str) -> Tensors:
        """The rows of `evaluate` added up to one, which is all that the server learns of the samples."""
        dataset, limit = getattr(self.data, split), self.job.cfg["trainer"][f"limit_{split}_batches"]
        if dataset is None or limit == 0:
            return {}
        datamodule = self._datamodule(Sources(test=evaluation_sources(self.job, "test", dataset)))
        batches: Any = self._trainer(Options(), [], limit_predict_batches=limit).predict(
            self.model, datamodule
        )
        names = [name for name in batches[0] if name != "index"]
        return {name: torch.cat([rows[name] for rows in batches]).sum(0, keepdim=True) for name in names}

    def _with_proximal_term(self, loss: LossFunction) -> LossFunction:
        """FedProx: add mu / 2 times the squared distance of the shared parameters from the round's start."""

        def proximal_loss(batch: Any) -> dict[str, Tensor] | None:
            if (terms := loss(batch)) is None:
                return None
            own = terms["loss"] if isinstance(terms, dict) else terms
            self._anchor = {name: value.to(self.model.device) for name, value in self._anchor.items()}
            distance = sum((self.model.get_parameter(k) - v).square().sum() for k, v in self._anchor.items())
            return {"loss": own + self.settings.mu / 2 * distance, "own": own}

        return proximal_loss


def scores_or_nothing(score: Callable[[Tensors], dict[str, float]], sums: Tensors) -> dict[str, float]:
    """One client may have no valid label in a split, as long as another has."""
    try:
        return score(sums) if sums else {}
    except UserError:
        return {}


class _Round(Callback):
    """Makes a new fit go on from the client's last round as central training would, and adds up its loss."""

    only_observes = True

    def __init__(self, before: PrivateState, earlier_epochs: int) -> None:
        self.before, self.earlier_epochs, self.rows, self.lr = before, earlier_epochs, 0, 0.0
        self.loss_sum: Tensor | float = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: object) -> None:
        optimizer = trainer.optimizers[0]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": self.before.optimizer})
        if self.before.loss_scale:  # or each round would skip its first steps to find the scale again
            trainer.precision_plugin.load_state_dict(self.before.loss_scale)
        steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        for config in trainer.lr_scheduler_configs:  # by the round, also for a client that sat some out
            ticks_per_epoch = steps if config.interval == "step" else 1
            schedules.advance(config.scheduler, self.earlier_epochs * ticks_per_epoch)
        self.lr = float(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: Trainer, model: object, outputs: Any, *_: object) -> None:
        if not outputs:  # the task has skipped this batch
            return
        rows = sum(rows.total for rows in trainer.train_dataloader.step.rows.values())  # type: ignore[union-attr]
        loss = outputs["terms"].get("own", outputs["terms"]["loss"])
        if has_loss_scale(trainer):  # a step that overflows is skipped
            rows, loss = rows * loss.isfinite(), loss.nan_to_num(0, 0, 0)
        self.loss_sum += rows * loss
        self.rows += rows
