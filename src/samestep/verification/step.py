"""The probe for one step of a run. It also notes each virtual device's gradients, and how large the values are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from samestep.errors import Diverged, UserError
from samestep.resume.internals import is_compiled
from samestep.strategy.fetching import takes_iterator
from samestep.system.hooks import wrapped
from samestep.verification.probe import Orders, Probe


class StepIsDone(BaseException):
    """Ends the fit, without being caught by the user's code."""


class StepProbe(Probe):
    """Lets the steps before `step` run as they did, notes that one, and raises `StepIsDone`."""

    def __init__(self, orders: Orders, step: int, is_last: bool = False) -> None:
        super().__init__(orders)
        self.is_last, self._is_done = is_last, False  # after the run's last step, the fit goes on to its end
        self.step, self.has_begun = step, False
        self.broken_at: int | None = None  # the first step after which a weight is not finite
        self._batches = 0  # of the step, so far
        self._takers = WeakIdKeyDictionary()  # by tensor, the innermost layers that it has gone into

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if takes_iterator(pl_module.training_step):
            raise UserError(
                "train=true cannot watch a training_step that takes dataloader_iter. Let it take a batch."
            )
        super().on_fit_start(trainer, pl_module)
        trainer.cleanup.enter_context(wrapped(self.resume.records, "after_batch", self._after_batch))
        if self.orders.compiled or any(map(is_compiled, pl_module.modules())):
            self.resume.history.eager_step = self.step

    def _place(self) -> str | None:
        if not self.has_begun or self._is_done or self.trainer.validating:
            return None
        accumulates = self.trainer.accumulate_grad_batches > 1
        return f"batch {self._batches} of step {self.step}" if accumulates else f"step {self.step}"

    def _summary(self, value: object) -> list[float]:
        """The checksum, the largest finite magnitude, and how many numbers are infinite and how many NaN."""
        largest, infinite, nans = 0.0, 0, 0
        for tensor in _tensors_in(value):
            values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
            if values.numel() and (values.is_floating_point() or values.is_complex()):
                sizes = values.abs()
                largest = max(largest, sizes.nan_to_num(0, 0).max().item())
                infinite, nans = infinite + int(sizes.isinf().sum()), nans + int(sizes.isnan().sum())
        return [*super()._summary(value), largest, infinite, nans]

    # The step's start and end.

    def _before_batch(self) -> None:
        trainer = self.trainer
        if self.has_begun or not trainer.training or self.resume.start or trainer.global_step < self.step:
            return
        if trainer.global_step > self.step:  # one batch has taken several
            raise StepIsDone
        self.has_begun = True
        trainer.cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code calls no hook
        trainer.cleanup.enter_context(wrapped(self.model, "training_step", self._note_own_loss))
        self._watch_layers()
        parameters = {name: each for name, each in self.model.named_parameters() if not is_lazy(each)}
        self._at_start = {name: each.detach().to("cpu", copy=True) for name, each in parameters.items()}
        self._hooks = trainer.cleanup.enter_context(ExitStack())
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                self._hooks.enter_context(parameter.register_hook(partial(self._note_own_gradient, name)))
        self._note("start of the step", "", self._tensors)

    def _tensors(self) -> dict[str, list[float]]:
        return {name: each for name, each in self._weights().items() if name.startswith("the weights")}

    def _after_batch(self, record: Callable[..., None], outputs: object, ends_step: bool) -> None:
        record(outputs, ends_step)
        records = self.resume.records
        if ends_step and self.broken_at is None:
            try:
                records.require_finite_weights()
            except Diverged as error:
                self.broken_at = error.args[1]
        if self.has_begun:
            records.losses.read(wait=True)
            if ends_step:
                self._note("update", "", self._update)
                self._is_done = True
                self._hooks.close()  # a checkpoint would take them for the model's
                if not self.is_last:
                    raise StepIsDone
            self._batches += 1

    def _update(self) -> dict[str, list[float]]:
        now = {name: each.detach() for name, each in self.model.named_parameters() if not is_lazy(each)}
        return {
            f"the update of {name}": self._summary(now[name].cpu() - before)
            for name, before in self._at_start.items()
            if name in now and now[name].shape == before.shape
        }

    # Each virtual device's loss and backward pass.

    def _note_own_loss(self, training_step: Callable[..., object], *args: object) -> object:
        output = training_step(*args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._note_on(self._device(), "own loss", "", {"the loss": loss})
        return output

    def _before_layer(self, layer: torch.nn.Module, inputs: object) -> None:
        super()._before_layer(layer, inputs)
        if name := self._name_of(layer):
            for tensor in _tensors_in(inputs):
                others = [
                    each for each in self._takers.setdefault(tensor, []) if not name.startswith(f"{each}.")
                ]
                self._takers[tensor][:] = dict.fromkeys([*others, name])

    def _after_layer(self, layer: torch.nn.Module, inputs: object, output: object) -> None:
        super()._after_layer(layer, inputs, output)
        if name := self._name_of(layer):
            for tensor in _tensors_in(output):
                if tensor.grad_fn:
                    takers = self._takers.setdefault(tensor, [])
                    note = partial(self._note_output_gradient, name, type(layer).__name__, takers)
                    tensor.register_hook(note)

    def _note_output_gradient(self, name: str, kind: str, takers: list[str], gradient: Tensor | None) -> None:
        through = " or ".join(takers) or f"the code that takes the output of {name}"
        with suppress(RuntimeError):  # as within `vmap`
            self._note_on(
                self._device(), "output gradient", f"{name} ({kind})", {name: gradient}, through=through
            )

    def _note_own_gradient(self, name: str, gradient: Tensor | None) -> None:
        """One virtual device's part, before the sum."""
        values: dict[str, object] = {f"the gradient of {name}": gradient}
        self._note_on(
            self._device(), "own gradient", name, values, through=f"the code that uses model.{name}"
        )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if not (is_lazy(value) or value.is_meta or value.is_nested):
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(entry)
    elif is_dataclass(value):
        yield from _tensors_in(getattr(value, "__dict__", None))
