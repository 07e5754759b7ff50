"""Checksums of each batch, layer, hook, gradient and weight, in the order of events."""

import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.nn.modules import module as torch_module

from samestep.resume.structure import Structure
from samestep.state import checksums
from samestep.state.all_state import all_state
from samestep.state.replay import BATCH_HOOKS, EPOCH_HOOKS
from samestep.state.slots import by_name
from samestep.system.hooks import wrapped
from samestep.system.lightnings import PACKAGES, acting_callbacks, around_hooks
from samestep.system.redirection import writing_to
from samestep.verification.loading import unrepeatable_loading
from samestep.verification.whole import FirstStep

_HOOKS = [*EPOCH_HOOKS, *BATCH_HOOKS, "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"]
_HOOKS += ["on_validation_batch_start", "on_validation_batch_end"]
_HOOKS += ["on_train_start", "on_train_end", "on_save_checkpoint"]

LEAST_EPOCHS, MOST_EPOCHS, SECONDS = 3, 100, 60  # of a trial that chooses its own length


@dataclass
class Orders:
    """For one start of a trial."""

    folder: Path
    epochs: int | None = None
    stop: tuple[int, str] | None = None  # an epoch, and "training", "validation" or "end"
    first_step: Literal["in turns", "whole"] | None = None  # for a trial of only that: see `whole.py`
    virtual_devices: int = 1
    compiled: bool = False  # then its layers cannot be watched

    def file(self, rank: int) -> Path:
        return self.folder / f"events-{rank}.jsonl"

    def probe(self) -> Callback:
        return FirstStep(self.file(0), self.first_step == "whole") if self.first_step else TrialProbe(self)


class Probe(Callback):
    """Appends a JSON line for each event to its rank's file. A subclass says when: see `_place`."""

    only_observes = True

    def __init__(self, orders: Orders) -> None:
        self.orders, self._counts = orders, Counter[str]()
        self._names = dict[int, str]()
        self._step: Any = None

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.trainer, self.model = trainer, pl_module
        self.resume, cleanup = trainer.checkpointer, trainer.cleanup
        self.resume.policy.checks = False  # all that a probe notes is compared, which says more
        self.orders.folder.mkdir(parents=True, exist_ok=True)
        self._file = cleanup.enter_context(self.orders.file(trainer.global_rank).open("a", buffering=1))
        self._file.write(json.dumps({"kind": "start"}) + "\n")
        owners = by_name(acting_callbacks(trainer)) | {type(pl_module).__name__: pl_module}
        self._owners = {id(owner): name for name, owner in owners.items()}
        cleanup.enter_context(around_hooks(owners.values(), _HOOKS, self._around_hook))

    def _watch_layers(self) -> None:
        self.trainer.cleanup.enter_context(torch_module.register_module_forward_pre_hook(self._before_layer))
        self.trainer.cleanup.enter_context(torch_module.register_module_forward_hook(self._after_layer))

    def _place(self) -> str | None:
        """Where the fit is, in words. None while nothing is to be noted."""
        raise NotImplementedError

    def _before_batch(self) -> None:
        """Ahead of all that is noted of a batch."""

    def _note(self, kind: str, name: str, values: Callable[[], object], **more: object) -> None:
        if self._file.closed or not (place := self._place()):  # a run may be validated after its fit
            return
        key = f"{place}|{kind}|{name}"
        self._counts[key] += 1
        event = {"key": f"{key}|{self._counts[key]}", "place": place, "kind": kind, "name": name} | more
        self._file.write(json.dumps(event | {"epoch": self.trainer.current_epoch, "values": values()}) + "\n")

    def _summary(self, value: object) -> list[float]:
        return [checksums.of_value(value)]

    def _weights(self) -> dict[str, list[float]]:
        found = {
            f"the weights of {name}": self._summary(each) for name, each in self.model.state_dict().items()
        }
        for number, optimizer in enumerate(self.trainer.optimizers):
            options = [
                {key: each for key, each in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            found[f"the options of optimiser {number}"] = self._summary(options)
        return found

    def _gradients(self) -> dict[str, list[float]]:
        named = self.model.named_parameters()
        return {
            f"the gradient of {name}": self._summary(each.grad)
            for name, each in named
            if each.grad is not None
        }

    # Batches, layers and hooks.

    def _note_batch(self) -> None:
        """Once, before any hook can change it."""
        loader = self.trainer.strategy.loader
        if loader is None or loader.step is self._step or not loader.batches:
            return
        self._step = loader.step
        self._before_batch()
        name = f"batch {loader.step.batch}" if self.trainer.validating else "the batch"
        for device, batch in checksums.batches_of(loader).items():
            self._note_on(device, "data", name, {"the data": batch})

    def _note_on(self, device: int, kind: str, name: str, values: dict[str, object], **more: object) -> None:
        """For what each virtual device has of its own."""

        def summaries() -> dict[str, list[float]]:
            return {key: self._summary(value) for key, value in values.items()}

        self._note(kind, f"{name} on device {device}", summaries, device=device, **more)

    def _around_hook(
        self, owner: object, name: str, method: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        name = f"{self._owners[id(owner)]}.{name}"

        def hook() -> object:
            with ExitStack() as stack:
                # Lightning's own callbacks write to the trial's folder anyway.
                if not (method.__module__ or "").startswith(PACKAGES):
                    stack.enter_context(writing_to(self.orders.folder / "written"))
                return method(*args, **kwargs)

        def state() -> dict[str, list[float]]:
            return self._weights() | (self._gradients() if "backward" in name or "optimizer" in name else {})

        def outcome() -> dict[str, list[float]]:
            found = state()
            if "batch_start" in name:
                found["the batch"] = self._summary(
                    [each for each in args if not hasattr(each, "state_dict") and each is not self.trainer]
                )
            return found

        if name.endswith(("on_train_start", "on_save_checkpoint")):
            return hook()
        if "batch_start" in name:
            self._note_batch()
        self._note("weights", f"before {name}", state)
        result = hook()
        self._note("hook", name, outcome)
        return result

    def _before_layer(self, layer: torch.nn.Module, inputs: object) -> None:
        self._note_layer("input", layer, inputs)

    def _after_layer(self, layer: torch.nn.Module, inputs: object, output: object) -> None:
        self._note_layer("layer", layer, output)

    def _note_layer(self, kind: str, layer: torch.nn.Module, value: object) -> None:
        if name := self._name_of(layer):
            with suppress(RuntimeError):  # as within `vmap`
                self._note_on(self._device(), kind, f"{name} ({type(layer).__name__})", {name: value})

    def _name_of(self, layer: torch.nn.Module) -> str | None:
        """None unless it is one of the model's layers, within a step."""
        return (
            self._names.get(id(layer)) if self.trainer.strategy.in_step and layer is not self.model else None
        )

    def _device(self) -> int:
        """The virtual device whose turn it is."""
        return self.trainer.strategy.loader.step.device

    # Lightning's hooks.

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self._names = {id(layer): f"model.{name}" for name, layer in self.model.named_modules()}
        self._note_batch()

    on_validation_batch_start = on_train_batch_start

    def on_before_optimizer_step(self, *_: object) -> None:
        self._note("gradient", "", self._gradients)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        terms = outputs.get("terms", outputs) if isinstance(outputs, dict) else {}
        if "loss" in terms:
            self._note("loss", "", lambda: {"the loss": self._summary(terms["loss"])})
        self._note("weights", "", self._weights)


class TrialProbe(Probe):
    """Notes a whole short run, and the state before each batch. At `orders.stop` it sends itself SIGTERM."""

    def __init__(self, orders: Orders) -> None:
        super().__init__(orders)
        self._state = dict[str, int]()
        self._shape: tuple[Structure, int] | None = None

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._began = time.monotonic()
        trainer.cleanup.enter_context(wrapped(trainer.fit_loop, "on_advance_end", self._around_epoch_end))
        if not self.orders.compiled:
            self._watch_layers()

    def _place(self) -> str | None:
        """A resumed fit repeats some hooks before its state is restored. Those calls do not count."""
        trainer = self.trainer
        if trainer.sanity_checking or (self.resume.start and not trainer.validating):
            return None
        place = f"batch {trainer.fit_loop.batch_idx} of epoch {trainer.current_epoch}"
        return f"the validation after {place}" if trainer.validating else place

    def _before_batch(self) -> None:
        self._note("state", "", self._changed_state)

    def _changed_state(self) -> dict[str, int]:
        earlier, self._state = self._state, all_state(self.trainer)
        return {path: value for path, value in self._state.items() if earlier.get(path) != value}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs)
        shape, self._shape = self._shape, (Structure.of(trainer), len(self.resume.fit_state.replay.calls))
        if shape and shape != self._shape:
            self._note("change", "", dict)
        if trainer.fit_loop.batch_idx == 0:
            self._reach("training")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and sum(trainer.num_val_batches) == 1:
            self._reach("validation")

    def on_validation_batch_end(self, trainer: Trainer, *args: object, **__: object) -> None:
        if not trainer.sanity_checking and sum(trainer.num_val_batches) > 1 and self._step.batch == 0:
            self._reach("validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_metrics()

    def _around_epoch_end(self, run: Callable[[], None]) -> None:
        run()
        self._note_metrics()

    def _note_metrics(self) -> None:
        metrics = self.trainer.callback_metrics
        self._note(
            "metrics", "", lambda: {name: metrics[name].double().flatten().tolist() for name in metrics}
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reach("end")
        done, is_late = trainer.current_epoch + 1, time.monotonic() > self._began + SECONDS
        most = self.orders.epochs or (done if is_late and done >= LEAST_EPOCHS else MOST_EPOCHS)
        if done >= most and done != trainer.max_epochs:
            self._note("cut", "", dict)
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._file.write(json.dumps({"kind": "final", "values": self._weights()}) + "\n")
        loading = unrepeatable_loading(trainer) if self.orders.epochs is None else ""
        end = {"kind": "end", "loading": loading, "steps": trainer.global_step}
        self._file.write(json.dumps(end) + "\n")

    def _reach(self, phase: str) -> None:
        self._note("phase", phase, dict)
        if (self.trainer.current_epoch, phase) == self.orders.stop and not self._file.closed:
            self._file.write(
                json.dumps({"kind": "stop", "epoch": self.trainer.current_epoch, "name": phase}) + "\n"
            )
            os.kill(os.getpid(), signal.SIGTERM)
