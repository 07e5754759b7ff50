"""Tells the user how the work is dealt, and when the number of virtual devices matters to the result."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from pytorch_lightning import Trainer

from samestep.data.loader import Loader
from samestep.elastic import seeding
from samestep.elastic.rows import draw_ticket
from samestep.elastic.virtual import VirtualDevices
from samestep.elastic.watch import RANDOM, Watch
from samestep.errors import UserError
from samestep.turns.obstacles import (
    noting_changed_buffers,
    noting_changed_parameters,
    noting_collectives,
    noting_kept_rows,
    obstacle_in,
    refusal,
)
from samestep.turns.record import DeviceRecord

log = logging.getLogger(__name__)


class Observer:
    """Keeps `record` up to date. Without `say` it is silent, as on all ranks but zero."""

    def __init__(self, record: DeviceRecord, compiled: bool, say: Callable[[str], None] | None) -> None:
        self.record, self.compiled, self.say = record, compiled, say
        self._checked: set[str] = set()  # the kinds of step that this start has taken
        self._warned: set[str] = set()
        self._described = False

    def note_devices(self, devices: VirtualDevices, step: int) -> None:
        """Before each training batch."""
        record = self.record
        if record.count and step and record.count != devices.count:
            record.changes.append(
                {"step": step, "virtual_devices": [record.count, devices.count], "causes": []}
            )
            record.watched = False
        record.count, record.fixed = devices.count, devices.fixed

    def describe(self, loader: Loader) -> None:
        """Once, before the first batch."""
        if self.say and not self._described:
            self._described = True
            count, real = loader.devices.count, loader.devices.ranks.world_size
            self.say(_deal(loader.devices, max(loader.step.rows_by_device.values())))
            if real > count:
                log.warning(
                    f"{real - count} of the {real} devices idle, as the run has {_some(count, 'virtual device')}."
                )

    @contextmanager
    def watching(self, trainer: Trainer, loader: Loader, stage: str) -> Iterator[None]:
        """Around a model's step, once its generators are seeded."""
        record = self.record
        if record.obstacle:
            self._require_lockstep(loader)
        with ExitStack() as stack:
            if stage not in self._checked:
                note = partial(self.note_obstacle, loader)
                stack.enter_context(noting_collectives(trainer.strategy, note))
                if loader.devices.takes_turns:
                    warn = partial(self._warn_of_change, stage)
                    stack.enter_context(noting_changed_parameters(trainer.lightning_module, warn))
                    if stage == "train" and loader.devices.count > 1:
                        rows = {len(each) for each in loader.step.rows.values()}
                        stack.enter_context(
                            noting_kept_rows(trainer.lightning_module, rows, self._warn_of_rows)
                        )
                    if stage != "train":
                        stack.enter_context(noting_changed_buffers(trainer.lightning_module, warn))
            if stage == "train" and self._searching():
                stack.enter_context(self._watching_generators(loader))
                if not record.watched:
                    stack.enter_context(self._watching_closely(trainer, loader))
            yield

    def _searching(self) -> bool:
        """In a run's first step, in the first on other virtual devices, and on from there until a cause shows."""
        record = self.record
        unexplained = bool(record.changes) and not record.changes[-1]["causes"]
        return not record.fixed and (unexplained or not record.watched)

    def end_step(self, trainer: Trainer, loader: Loader, stage: str) -> None:
        self._checked.add(stage)
        record = self.record
        if loader.learnt.exchanges_in_hooks:
            record.obstacle = "a hook calls samestep.mean or samestep.gather"
        if stage != "train":
            return
        if self._searching():
            if loader.step.collate_draws:
                record.dependence.setdefault("collate", f"the collate function or load_batch {RANDOM}")
            self._warn_of_dependence(self.way_out(trainer))
        else:
            loader.watches_collate = False
        if not record.watched:
            learnt = loader.learnt
            for calls in (learnt.unbatched, learnt.time_first):
                calls.update(*loader.devices.ranks.all_gather(calls))
            record.unbatched, record.time_first = sorted(learnt.unbatched), sorted(learnt.time_first)
            record.watched = True
        if loader.scope.batch_wide and trainer.accumulate_grad_batches > 1:
            self._warn(
                "accumulation",
                f"With accumulate_grad_batches={trainer.accumulate_grad_batches}, {loader.scope.batch_wide} covers "
                "one batch and not the whole optimiser step. To cover it in the same memory, multiply the batch "
                "size and virtual_devices by that number instead.",
            )

    def way_out(self, trainer: Trainer) -> str:
        """For a model that depends on the device count."""
        if obstacle := self.record.obstacle or obstacle_in(trainer.lightning_module, sync_batchnorm=False):
            return f"Keep to one device count: virtual devices cannot help, because {obstacle}."
        return "A run that starts with virtual_devices=N is the same on any device count."

    def _warn_of_dependence(self, way_out: str) -> None:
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
                    f"{after} virtual devices: {'; '.join(change['causes'])}. {way_out}",
                )
        elif causes:
            self._warn(
                "dependence", f"This model depends on the device count: {'; '.join(causes)}. {way_out}"
            )

    def _warn(self, topic: str, message: str) -> None:
        if self.say and topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)

    @contextmanager
    def _watching_closely(self, trainer: Trainer, loader: Loader) -> Iterator[None]:
        """A watch may change which kernels run. So it is kept to steps that no stop can choose."""
        model, scope = trainer.lightning_module, loader.scope
        if self.compiled:  # it would be compiled twice

            def note(name: str) -> None:
                self.record.dependence.setdefault("buffers", f"{name} keeps batch statistics")

            with noting_changed_buffers(
                model, lambda name: note(name) if model.get_buffer(name).ndim else None
            ):
                yield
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
        if _states() != expected:
            self.record.dependence.setdefault(RANDOM, f"the step {RANDOM}")

    def note_obstacle(self, loader: Loader, obstacle: str) -> None:
        self.record.obstacle = obstacle
        if loader.devices.sharded:
            raise refusal("trainer.fsdp", obstacle)
        if loader.devices.fixed:
            raise refusal(f"virtual_devices={loader.devices.count}", obstacle)
        if loader.devices.takes_turns:  # the run had not come across this before it moved to fewer devices
            self._require_lockstep(loader)
            self._warn(
                "obstacle",
                f"The model cannot take turns, because {obstacle}. Until the next start, that call covers one "
                "turn of each device.",
            )

    def _require_lockstep(self, loader: Loader) -> None:
        """A collective of the model's own would hang in a turn that another rank does not have."""
        devices, rows = loader.devices, loader.step.rows_by_device
        ranks = range(devices.ranks.world_size)
        if len({max(1, len(rows.keys() & devices.of_rank(rank))) for rank in ranks}) > 1:
            raise UserError(
                f"The model cannot take turns, because {self.record.obstacle}. Go on with {devices.count} "
                "devices, or with one."
            )

    def _warn_of_rows(self, name: str) -> None:
        self._warn(
            "kept rows",
            f"The step keeps its rows' values in {name}. In the next step, every virtual device finds those of the "
            "first there. That is harmless if nothing reads them, and wrong for a recurrent state.",
        )

    def _warn_of_change(self, stage: str, name: str) -> None:
        self._warn(
            f"changes in {stage}",
            f"The {stage} step itself changes {name}, and does so in every turn. Unless a second time changes "
            "nothing, the result depends on the devices. Move that code to a hook that runs once per step.",
        )


def _states() -> list[object]:
    return [*seeding.cpu_states(), *(on_gpu.tolist() for on_gpu in seeding.torch_states()[1:])]


def _deal(devices: VirtualDevices, rows: int) -> str:
    """The line that says how the work is dealt."""
    count, real = devices.count, devices.ranks.world_size
    turns = math.ceil(count / real)
    line = f"{_some(count, 'virtual device')} of up to {_some(rows, 'row')} on {_some(real, 'device')}"
    if not devices.takes_turns:
        return f"{line}, with plain DDP." if real > 1 else f"{line}."
    line += f", in {_some(turns, 'turn')}{', with FSDP' * devices.sharded}."
    if count > real and count % real:
        even = max(number for number in range(1, real) if count % number == 0)
        line += f" The deal is uneven, which wastes {1 - count / (turns * real):.0%} of the devices' time."
        line += f" On {even} or {count} it is even."
    return line


def _some(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
