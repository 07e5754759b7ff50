"""Tells the user how the work is dealt, and when the number of virtual devices matters to the result."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from samestep.data.loader import Loader
from samestep.elastic import seeding
from samestep.elastic.rows import draw_ticket
from samestep.elastic.virtual import VirtualDevices
from samestep.elastic.watch import RANDOM, Watch
from samestep.hooks import replaced
from samestep.turns import internals
from samestep.turns.model_state import teacher_of
from samestep.turns.record import DeviceRecord, refusal

log = logging.getLogger(__name__)

_COLLECTIVES = ["all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all"]
_COLLECTIVES += ["all_to_all_single", "broadcast", "gather", "reduce", "reduce_scatter_tensor"]
_MAY_COMMUNICATE = (
    "samestep.elastic.",
    "torchmetrics.",
    "torch.distributed.distributed_c10d",
    "lightning_fabric.",
)


class Observer:
    """Keeps `record` up to date. Without `say` it is silent, as on all ranks but zero."""

    def __init__(self, record: DeviceRecord, compiled: bool, say: Callable[[str], None] | None) -> None:
        self.record, self.compiled, self.say = record, compiled, say
        self._checked: set[str] = set()  # the kinds of step that this start has taken
        self._warned: set[str] = set()

    def note_devices(self, devices: VirtualDevices, step: int) -> None:
        """Before each training batch."""
        record = self.record
        if record.count and step and (record.count, record.format_1) != (devices.count, devices.format_1):
            causes = ["virtual_devices=false draws other random numbers"] * (
                record.format_1 != devices.format_1
            )
            record.changes.append(
                {"step": step, "virtual_devices": [record.count, devices.count], "causes": causes}
            )
            record.watched = False
        record.count, record.fixed, record.format_1 = devices.count, devices.fixed, devices.format_1

    def describe(self, loader: Loader) -> None:
        devices, rows = loader.devices, max(loader.step.rows_by_device.values())
        count, real = devices.count, devices.ranks.world_size
        if self.say is None or "deal" in self._warned:
            return
        self._warned.add("deal")
        turns = math.ceil(count / real)
        line = f"{_some(count, 'virtual device')} of up to {_some(rows, 'row')} on {_some(real, 'device')}"
        line += (
            f", in {_some(turns, 'turn')}."
            if devices.takes_turns
            else ", with plain DDP."
            if real > 1
            else "."
        )
        if count > real and count % real:
            even = max(number for number in range(1, real) if count % number == 0)
            line += (
                f" The deal is uneven, which wastes {1 - count / (turns * real):.0%} of the devices' time."
                f" The most that divide {count} evenly are {even}."
            )
        self.say(line)
        if real > count:
            log.warning(
                f"{real - count} of the {real} devices idle, as the run has only {count} virtual ones."
            )

    @contextmanager
    def watching(self, trainer: Trainer, loader: Loader, stage: str) -> Iterator[None]:
        """Around a model's step, once its generators are seeded."""
        record = self.record
        with ExitStack() as stack:
            if stage not in self._checked and not loader.devices.format_1:
                stack.enter_context(self._checking_turns(trainer, loader.devices))
            if stage == "train" and self._searching():
                stack.enter_context(self._watching_generators(loader))
                if not record.watched:
                    stack.enter_context(self._watching_closely(trainer, loader))
            yield

    def _searching(self) -> bool:
        """In a run's first step, in the first on other virtual devices, and on from there until a cause shows."""
        record = self.record
        return not record.fixed and (
            not record.watched or any(not each["causes"] for each in record.changes[-1:])
        )

    def end_step(self, trainer: Trainer, loader: Loader, stage: str) -> None:
        self._checked.add(stage)
        record = self.record
        if stage != "train":
            return
        if self._searching():
            if loader.step.collate_draws:
                record.dependence.setdefault("collate", f"the collate function or load_batch {RANDOM}")
            self._warn_of_dependence()
        if not record.watched:
            loader.unbatched.update(*loader.devices.ranks.all_gather(loader.unbatched))
            record.watched, record.unbatched = True, sorted(loader.unbatched)
        if loader.scope.batch_wide and trainer.accumulate_grad_batches > 1:
            self._warn(
                "accumulation",
                f"With accumulate_grad_batches={trainer.accumulate_grad_batches}, {loader.scope.batch_wide} covers "
                "one batch and not the whole optimiser step. To cover it in the same memory, multiply the batch "
                "size and virtual_devices by that number instead.",
            )

    def _warn_of_dependence(self) -> None:
        record = self.record
        causes = list(record.dependence.values())
        if record.changes:
            change = record.changes[-1]
            change["causes"] += causes
            if change["causes"]:
                before, after = change["virtual_devices"]
                self._warn(
                    "dependence",
                    f"The mathematics of this run change at step {change['step']}, where it goes from {before} to "
                    f"{after} virtual devices: {'; '.join(change['causes'])}. A run that starts with "
                    "virtual_devices=N is the same on any device count.",
                )
        elif causes:
            message = f"This model depends on the device count: {'; '.join(causes)}."
            if record.format_1 and record.count > 1 and RANDOM in record.dependence:
                message += " Under virtual_devices=false, all devices draw the same numbers."
            self._warn("dependence", f"{message} With virtual_devices=N it is the same on any count.")

    def _warn(self, topic: str, message: str) -> None:
        if self.say and topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)

    @contextmanager
    def _watching_closely(self, trainer: Trainer, loader: Loader) -> Iterator[None]:
        """A watch may change which kernels run. So it is kept to steps that no stop can choose."""
        model, scope = trainer.lightning_module, loader.scope
        if self.compiled:  # it would be compiled twice
            floats = {name: each.clone() for name, each in model.named_buffers() if each.is_floating_point()}
            yield
            for name, before in floats.items():
                if before.layout == torch.strided and not torch.equal(before, model.get_buffer(name)):
                    self.record.dependence.setdefault("buffers", f"{name} keeps batch statistics")
            return
        scope.watch = watch = Watch(model, {len(rows) for rows in loader.step.rows.values()})
        scope.learning = trainer.global_step == loader.step.batch == 0
        with watch:
            yield
        scope.watch = None
        self.record.dependence |= watch.findings

    @contextmanager
    def _watching_generators(self, loader: Loader) -> Iterator[None]:
        """This costs little, and so can go on for a model that draws only in some steps."""
        before, replay = _states(), torch.Generator().set_state(torch.get_rng_state())
        yield
        for _ in loader.scope.tickets:  # our own noise has drawn these
            draw_ticket(replay)
        expected = [replay.get_state().numpy().tobytes(), *before[1:]]
        first = 1 if loader.devices.format_1 else 0  # our own noise then draws unnoted from torch's generator
        if _states()[first:] != expected[first:]:
            self.record.dependence.setdefault(RANDOM, f"the step {RANDOM}")

    @contextmanager
    def _checking_turns(self, trainer: Trainer, devices: VirtualDevices) -> Iterator[None]:
        """Look for what would go wrong in turns: the model's own collectives, and changes to its parameters."""
        model = trainer.lightning_module

        def noted(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
            @torch.compiler.disable
            def call(*args: Any, **kwargs: Any) -> Any:
                if not _caller().startswith(_MAY_COMMUNICATE):
                    self.record.obstacle = (
                        f"its step calls {name}, where it could call samestep.gather or mean"
                    )
                    if devices.takes_turns and max(devices.count, devices.ranks.world_size) > 1:
                        raise refusal(devices.count, self.record.obstacle)
                return collective(*args, **kwargs)

            return call

        restored = set(teacher_of(model))
        checked = model.named_parameters() if devices.takes_turns else ()
        versions = {name: internals.version(each) for name, each in checked if each not in restored}
        with ExitStack() as stack:
            strategy = trainer.strategy
            stack.enter_context(
                replaced(strategy, "all_gather", noted("self.all_gather", strategy.all_gather))
            )
            for name in _COLLECTIVES if dist.is_initialized() else ():
                stack.enter_context(
                    replaced(dist, name, noted(f"torch.distributed.{name}", getattr(dist, name)))
                )
            yield
        for name, before in versions.items():
            if internals.version(model.get_parameter(name)) != before:
                self._warn(
                    "parameters",
                    f"The step itself changes {name}, and does so in every turn. Unless a second time changes "
                    "nothing, the result depends on the devices: move that code to on_train_batch_end.",
                )


def _states() -> list[object]:
    return [*seeding.cpu_states(), *seeding.torch_states()[1:]]


def _caller() -> str:
    """The module whose code has called a collective."""
    frame: Any = inspect.currentframe()
    while (name := frame.f_globals.get("__name__", "")).startswith((__name__, "torch._dynamo")):
        frame = frame.f_back
    return name


def _some(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
