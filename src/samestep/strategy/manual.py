"""A step that steps optimisers itself. All turns meet, and what changes the weights then happens once on each rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep.strategy import internals
from samestep.strategy.gradients import Expected, Gradients, accumulate
from samestep.strategy.step import StepInTurns
from samestep.system.devices.ordered_sum import in_order
from samestep.system.hooks import replaced, wrapped
from samestep.system.lightnings import has_hook


class ManualOptimization:
    """The rank's first turn acts, since it is the first to go on from a meeting. The others take its result."""

    def __init__(self, step: StepInTurns) -> None:
        self.step, self.trainer = step, step.trainer
        self._gradients: Gradients | None = None
        self._totals: list[tuple[Tensor, Tensor]] = []
        self._averaged: set[Tensor] = set()  # since their optimiser's last step
        self._plain: set[int] = set()  # the turns that have run a plain `backward` since the latest average
        self._outcome: tuple[object, list[Tensor | None]] = None, []  # of the first turn's latest act

    @contextmanager
    def intercepted(self, in_attributes: list[Any]) -> Iterator[None]:
        """However the step has come by an optimiser or a scheduler."""
        trainer = self.trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        steppers = [
            *internals.lightning_optimizers(trainer),
            *trainer.optimizers,
            *schedulers,
            *in_attributes,
        ]
        # Such as the one that SAM has within its own.
        steppers += [
            each for outer in steppers for each in vars(outer).values() if isinstance(each, Optimizer)
        ]
        with wrapped(torch.autograd, "backward", self._noting), ExitStack() as stack:
            for each in {id(each): each for each in steppers}.values():
                stack.enter_context(
                    replaced(each, "step", wraps(each.step)(partial(self._step, each, each.step)))
                )
            yield

    def _noting(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._plain.add(self.step.turn)
        backward(*args, **kwargs)

    @torch.compiler.disable
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        step, precision, model = self.step, self.trainer.precision_plugin, self.trainer.lightning_module
        step.require_one_run("manual_backward")
        self.average("manual_backward")
        earlier = step.swap_gradients(None)
        gradients = self._sum(step.parameters)
        gradients.add(step.turn, loss, step.weight, lambda: 0, *args, **kwargs)
        self._plain.discard(step.turn)
        step.swap_gradients(earlier)
        totals = self._mean("manual_backward", gradients)
        owners = [model, *self.trainer.callbacks]  # type: ignore[attr-defined]
        if not any(has_hook(each, f"on_{when}_backward") for each in owners for when in ("before", "after")):
            accumulate(totals)
            return loss.detach()

        def with_hooks() -> None:
            scaled = precision.pre_backward(mean_loss, model)
            accumulate(totals)
            precision.post_backward(scaled, model)

        mean_loss = step.meet("manual_backward", loss.detach() * step.weight, _mean)
        self._once("manual_backward", with_hooks)
        return loss.detach()

    def _sum(self, parameters: list[Tensor]) -> Gradients:
        if self._gradients is None:
            self._gradients = Gradients(self.trainer, parameters, self.step.devices, Expected(overlap=False))
        return self._gradients

    def _mean(self, what: str, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
        """This turn's own copy, which it may clip."""
        uses = self.step.meet(what, gradients.use(self.step.turn))
        if self.step.is_first:
            self._gradients, self._totals = None, gradients.result(uses)
            self._averaged.update(parameter for parameter, _ in self._totals)
        if self.step.turn == self.step.devices.turns[-1]:
            return self._totals
        return [(parameter, total.clone()) for parameter, total in self._totals]

    @torch.compiler.disable
    def _step(self, stepper: object, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        if self.step.acts_for_all:  # Lightning's optimiser calls torch's
            return method(*args, **kwargs)
        what = f"{type(stepper).__name__.removeprefix('Lightning')}.step"
        self.step.require_one_run(what)
        parameters = [each for group in getattr(stepper, "param_groups", ()) for each in group["params"]]
        if not parameters:  # a scheduler. If it follows a loss, that must be the same on all ranks
            self.average(what)
            args, kwargs = self.step.meet(what, (args, kwargs))[0]
            return self._once(what, partial(method, *args, **kwargs))
        if closure := kwargs.pop("closure", None) or (args[0] if args and callable(args[0]) else None):
            return self._with_closure(what, partial(method, **kwargs), closure, parameters)
        self.average(what, parameters)
        return self._once(what, partial(method, *args, **kwargs), parameters)

    def average(self, what: str, stepped: Sequence[Tensor] = ()) -> None:
        """A plain `loss.backward()` leaves each device its own gradients, and the weights are the same on all. So do
        gradients that the step has assigned for the `stepped` parameters.
        """
        step = self.step
        if step.turn in self._plain:
            self._plain.remove(step.turn)
            parameters = list(dict.fromkeys([*step.parameters, *stepped]))
        elif stepped and self._averaged.isdisjoint(stepped):
            parameters = [
                each for each in dict.fromkeys([*step.parameters, *stepped]) if each not in self._averaged
            ]
        else:
            return
        for gradient in (each.grad for each in parameters if each.grad is not None):
            gradient.mul_(step.weight / step.devices.count)
        (gradients := self._sum(parameters)).add(step.turn, None, 1, lambda: 0)
        accumulate(self._mean(what, gradients))

    def _once(self, what: str, act: Callable[[], object], stepped: list[Tensor] | None = None) -> object:
        with self._acting(what) as acts:
            if acts:
                self._averaged.difference_update(stepped or ())
                self._keep(act())
        return self._taken()

    @contextmanager
    def _acting(self, what: str) -> Iterator[bool]:
        """Meet. Parameters that the step itself has changed then follow device 0."""
        step = self.step
        of_device_zero = step.meet(what, step.changed_parameters() if step.turn == 0 else None)[0]
        if not step.is_first:
            yield False
            return
        with step.for_all(f"{what} {step.passed[step.turn]}", of_device_zero):
            yield True

    def _keep(self, result: object) -> None:
        gradients = [each.grad for each in self.step.parameters] if self.step.devices.turns[1:] else []
        self._outcome = result, [each if each is None else each.clone() for each in gradients]

    def _taken(self) -> object:
        result, gradients = self._outcome
        if not self.step.is_first:
            self.step.swap_gradients([each if each is None else each.clone() for each in gradients])
        return result

    def _with_closure(
        self, what: str, method: Callable[..., object], closure: Callable[[], Any], parameters: list[Tensor]
    ) -> object:
        """Each time that the first turn's optimiser calls its closure, all turns run their own."""
        step = self.step

        def in_this_turn() -> Tensor | None:
            with torch.enable_grad():
                loss = closure()
            self.average(what, parameters)
            return step.meet(
                what, None if loss is None else torch.as_tensor(loss).detach() * step.weight, _mean
            )

        def in_all_turns() -> Tensor | None:
            acting.close()
            step.meet(what, True)
            loss = in_this_turn()
            acting.enter_context(self._acting(what))
            return loss

        with ExitStack() as acting:
            if acting.enter_context(self._acting(what)):
                self._keep(method(closure=in_all_turns))
                self._averaged.difference_update(parameters)
        while step.meet(what, False)[0]:
            in_this_turn()
            with self._acting(what):
                pass
        return self._taken()


def _mean(values: list[Any]) -> Any:
    return None if values[0] is None else in_order(values) / len(values)
