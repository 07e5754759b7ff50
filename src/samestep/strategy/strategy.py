"""The strategy that makes Lightning's steps those of DDP on the loader's virtual devices.

It is mixed into the strategy that a Trainer has, which goes on starting the ranks and placing the model. So it serves
one device and several, both names of Lightning's package, and a user's own subclass.
"""

import logging
import pickle
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor

from samestep.data.loader import Loader
from samestep.errors import UserError
from samestep.strategy import fetching, internals, record
from samestep.strategy.batches import Batches
from samestep.strategy.collected import Collected
from samestep.strategy.gradients import accumulate
from samestep.strategy.kernels import deterministic_kernels, explained
from samestep.strategy.logs import weighted_mean
from samestep.strategy.manual import ManualOptimization
from samestep.strategy.step import Between, StepInTurns
from samestep.strategy.uneven_metrics import gathering_uneven_lists
from samestep.system.devices import messages, world
from samestep.system.devices.group import Groups
from samestep.system.devices.ranks import Ranks
from samestep.system.devices.seeding import generator_states
from samestep.system.hooks import replaced
from samestep.system.lightnings import acting_callbacks, around_hooks, has_hook

log = logging.getLogger(__name__)

_Strategy = DDPStrategy if TYPE_CHECKING else object
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_SETUP_HOOKS = ("setup", "configure_model", "configure_optimizers")


@dataclass
class StepOptions:
    deterministic: bool = True
    way_out: str = "trainer.deterministic=false"  # how the user switches that off
    say: Callable[[str], None] | None = log.info  # gets the line on how the work is dealt
    skip_steps: Sequence[range] = ()  # no model or hook sees their batches. They count as steps all the same


def require_a_device_each(groups: Groups, warns: bool) -> None:
    """For a hook that has read its rank, and runs only once in each process."""
    devices, problem = (
        groups.devices,
        f"The fit is set up by code that reads its rank, at {groups.read_in_setup}",
    )
    way_out = "Read the rank in train_dataloader or in the step, or ask trainer.is_global_zero."
    if not devices.are_the_ranks:
        raise UserError(
            f"{problem}. That needs a real device for each of the {devices.count} virtual ones. {way_out}"
        )
    if warns and devices.ranks.rank == 0:
        _warn_once(f"{problem}. So this run can go on only on {devices.count} devices. {way_out}")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


class InLockstep(_Strategy):  # type: ignore[misc,valid-type]
    trainer: Any  # with the `options` and the `cleanup` of what it is running
    between: Between
    loader: Loader | None = None  # of the latest batch
    in_step: bool = False
    _layer_sync = property(lambda self: None)  # a step synchronises BatchNorm itself

    @property
    def options(self) -> StepOptions:
        return self.trainer.options

    # Rank and world size.

    @property
    def global_rank(self) -> int:
        if world.is_real():
            return getattr(super(), "global_rank", 0)
        return dist.get_rank() if dist.is_initialized() else 0

    @property
    def world_size(self) -> int:
        if world.is_real():
            return getattr(super(), "world_size", 1)
        return dist.get_world_size() if dist.is_initialized() else 1

    @property
    def is_global_zero(self) -> bool:
        """Not in a turn that only repeats device 0's."""
        return self.global_rank == 0 and (
            world.is_real() or not dist.is_initialized() or world.shown_rank() == 0
        )

    # Collectives. On one real device, Lightning's own would do nothing.

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        gather = super().all_gather if world.is_real() else internals.all_gather
        return gather(tensor, group, sync_grads)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if world.is_real() or not dist.is_initialized():
            return super().broadcast(obj, src)
        message = pickle.dumps(obj if self.global_rank == src else None)  # so that each gets a copy
        return pickle.loads(self.between.groups.meetings().meet(f"broadcast from {src}", message)[src])

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if world.is_real() or not dist.is_initialized():
            return super().barrier(*args, **kwargs)
        dist.barrier()

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if world.is_real():
            return super().reduce_boolean_decision(decision, all)
        votes = self.all_gather(torch.tensor(bool(decision), device=self.root_device))
        return bool(votes.all() if all else votes.any())

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if not world.is_real():
            return internals.all_reduce(tensor, group, reduce_op)
        if self.world_size == 1 or group is not None or not isinstance(reduce_op, str):
            return super().reduce(tensor, group=group, reduce_op=reduce_op)
        if self.between.groups.devices.is_single:  # what the ranks that idle have logged is a repeat
            return tensor
        if reduce_op not in ("mean", "avg"):
            return super().reduce(tensor, group=group, reduce_op=reduce_op)
        # For `sync_dist=True` in a hook. Lightning's mean of three equal values may not be that value.
        values = messages.all_gather(
            Ranks.world(), {self.global_rank: tensor.to(self.root_device)}, self.root_device
        )
        return weighted_mean([*values.values()], [1] * len(values)).to(tensor)

    # Setting up.

    def setup_environment(self) -> None:
        restore_generators, trainer, wrap = (
            generator_states(),
            self.trainer,
            self.trainer.cleanup.enter_context,
        )
        super().setup_environment()
        devices = trainer.choose_devices()
        groups = Groups(devices, self.root_device, trainer.cleanup)
        threads = wrap(ThreadPoolExecutor(len(devices.turns), "turn"))
        sharded = self.sharded if devices.sharded else None
        syncs = internals.syncs_batch_norm(trainer)
        self.between = Between(groups, threads, syncs, sharded, internals.broadcasts_buffers(self))
        wrap(deterministic_kernels() if self.options.deterministic else nullcontext())
        if trainer.options.state.sets_up_by_ranks:
            return
        # DDP seeds the generators again before `setup`, and a single device does not.
        internals.seed_again() if devices.count > 1 else restore_generators()
        owners = (self.lightning_module, trainer.datamodule, *acting_callbacks(trainer))
        wrap(around_hooks(owners, _SETUP_HOOKS, self._set_up_for_all))

    def _set_up_for_all(
        self, owner: object, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """It runs once on each rank, and finds the world size of the virtual devices."""
        groups = self.between.groups

        def run() -> tuple[Any, list[str]]:
            with groups.noting_the_rank() as readings:
                return hook(*args, **kwargs), readings

        # Ranks that idle beside a single device cannot tell that they do. They find what the first has written.
        is_repeated = name == "setup" and groups.devices.is_single
        result, readings = Ranks.world().local_rank_zero_first(run) if is_repeated else run()
        groups.read_in_setup = groups.read_in_setup or "".join(readings)
        if readings and name != "setup":  # which is judged by the loaders that come of it
            require_a_device_each(groups, warns=self.trainer.state.fn == "fit")
        return result

    def configure_ddp(self) -> None:
        """No wrapper: it would run the gradients' hooks on a side stream. But all begin with rank zero's weights."""
        model: Any = self.lightning_module
        self.trainer.cleanup.enter_context(replaced(model, "no_sync", nullcontext))  # it would only save time
        for each in (*model.parameters(), *model.buffers()):
            if not torch.nn.parameter.is_lazy(each) and each.layout == torch.strided:
                dist.broadcast(first := each.detach().clone(memory_format=torch.contiguous_format), 0)
                if not torch.equal(first, each):
                    each.detach().copy_(first)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        model, wrap = trainer.lightning_module, trainer.cleanup.enter_context
        self.loader, self._skips, self._has_said = None, False, set[str]()
        self._manual: ManualOptimization | None = None  # within a training step in turns
        self._gradients: list[tuple[Tensor, Tensor]] | None = None  # that the turns have left for `backward`
        self.batches: Batches | None = None  # of a step that takes one
        if trainer.state.fn == "predict":
            return
        wrap(gathering_uneven_lists() if self.world_size > 1 else nullcontext())
        if fetching.fetches_its_own(model):
            fetching.check(self.between.groups.devices, bool(self.options.skip_steps))
        else:
            self.batches = Batches(trainer, trainer.cleanup)
        turns = len(self.between.groups.devices.turns)
        internals.allow_more_compilations(8 * turns)  # code that reads its rank is compiled for each
        self.between.expected.overlap = not has_hook(model, "backward")  # it may look at the gradients
        trainer.cleanup.callback(self.between.attributes.take_from_hooks)
        if self.options.skip_steps:
            hooks = ("on_train_batch_start", "on_train_batch_end")
            wrap(around_hooks((model, *acting_callbacks(trainer)), hooks, self._unless_skipped))
        trainer.after_setup()

    def _unless_skipped(self, owner: object, name: str, hook: Callable[..., Any], *args: Any) -> Any:
        """A hook expects a loss, and a skipped step has none."""
        return None if self._skips else hook(*args)

    # A step. Whatever runs once for it draws the same random numbers on all ranks.

    def transfer(self, loader: Loader, dataloader_idx: int = 0) -> Any:
        """The batch of the rank's first turn, on the device."""
        batch = self.batches.first(loader) if self.batches else loader.batches[0]
        return internals.transfer(self.trainer, batch, dataloader_idx)

    def begin_batch(self, loader: Loader, dataloader_idx: int = 0) -> None:
        """Before the user's hooks that start it."""
        trainer = self.trainer
        if not self.batches:  # the step fetches its own
            return
        if trainer.training:
            self._skips = any(trainer.global_step in steps for steps in self.options.skip_steps)
        self.loader, rows = loader, loader.step.rows_by_device.values()
        self.batches.begin(loader, dataloader_idx)
        loader.reseed("hooks")
        if not loader.devices.is_single:
            internals.weigh_logs_by(trainer, sum(rows))
        if not trainer.sanity_checking and self._is_news("deal"):
            self.options.say(record.deal(loader.devices, self.world_size, max(rows)))  # type: ignore[misc]

    def _is_news(self, topic: str) -> bool:
        is_new = topic not in self._has_said
        self._has_said.add(topic)
        return is_new and self.is_global_zero and self.options.say is not None

    def training_step(self, *args: Any) -> Any:
        model: Any = self.lightning_module
        if not self.batches:
            return super().training_step(*args)
        assert self.loader
        if self._skips:
            self.loader.reseed("after")
            warnings.filterwarnings("ignore", "`training_step` returned `None`")  # it was not called
        output = None if self._skips else self._take("train", *args)
        has_no_loss = output is None or (isinstance(output, dict) and output.get("terms") == {})
        if has_no_loss and model.automatic_optimization:
            return None
        batches = self.trainer.accumulate_grad_batches
        if batches > 1 and (call := self.loader.scope.batch_wide) and self._is_news("accumulation"):
            log.warning(
                f"With accumulate_grad_batches={batches}, {call} covers one batch and not the whole optimiser step. "
                "To cover it in the same memory, multiply the batch size and virtual_devices by that number instead."
            )
        return output

    def validation_step(self, *args: Any) -> Any:
        return self._take("val", *args) if self.batches else super().validation_step(*args)

    def test_step(self, *args: Any) -> Any:
        return self._take("test", *args) if self.batches else super().test_step(*args)

    def _take(self, kind: str, batch: Any, *args: Any) -> Any:
        loader, forward = self.loader, partial(self._forward, kind, args)
        assert loader
        self.in_step = True
        try:
            with explained(loader, self.options.way_out):
                take = self._as_one_device if loader.devices.is_single else self._in_turns
                output = take(kind, forward, batch)
        finally:
            self.in_step, self._manual = False, None
        loader.reseed("after")
        return output

    def _forward(self, kind: str, args: tuple[Any, ...], batch: Any) -> Any:
        assert self.loader
        self.loader.reseed("forward", self.loader.devices.shown_as(self.loader.step.device))
        step = partial(getattr(super(), _STEPS[kind]), batch, *args)
        if not (sharded := self.between.sharded):
            output = step()
            if self._manual and not self.trainer.lightning_module.automatic_optimization:
                self._manual.average("the end of a step with a plain backward")
            return output
        with getattr(self.precision_plugin, f"{kind}_step_context")():
            return sharded.take_turn(kind, step)

    def _as_one_device(self, kind: str, forward: Callable[[Any], Any], batch: Any) -> Any:
        if not world.real_group():
            return forward(batch)
        before = None if self.is_global_zero else Collected([*self.trainer.lightning_module.modules()])
        with world.hidden():
            output = forward(batch)
        if before:  # this rank idles
            before.restore(only_metrics=True)
        return output

    def _in_turns(self, kind: str, forward: Callable[[Any], Any], batch: Any) -> Any:
        trainer, model = self.trainer, self.trainer.lightning_module
        assert self.loader and self.batches
        is_automatic = kind == "train" and model.automatic_optimization
        begins_step = self.loader.step.batch % trainer.accumulate_grad_batches == 0
        if is_automatic and begins_step and trainer.optimizers and not has_hook(model, "optimizer_zero_grad"):
            trainer.optimizers[0].zero_grad()  # Lightning frees them only after all the turns
        step = StepInTurns(trainer, self.batches, self.between, forward, training=kind == "train")
        self._manual = ManualOptimization(step) if step.training else None
        output = step.take(batch, self._manual.intercepted if self._manual else nullcontext)
        self._gradients = step.gradients if is_automatic else None
        if self.between.sharded:
            self.between.sharded.end_step()
        return output

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._manual and not self._manual.step.acts_for_all:
            return self._manual.backward(closure_loss, *args, **kwargs)
        precision, model, loader = self.precision_plugin, self.trainer.lightning_module, self.loader
        loss = precision.pre_backward(closure_loss, model)
        if (
            self._gradients is not None
        ):  # the turns have run backward. Only now has Lightning cleared the old ones
            accumulate(self._gradients)
            self._gradients = None
        elif loader and self.batches:
            with explained(loader, self.options.way_out):
                precision.backward(loss, model, optimizer, *args, **kwargs)
        else:
            fetching.backward(self.trainer, self.between.groups.devices, loss, optimizer, *args, **kwargs)
        if loader and model.automatic_optimization:
            loader.reseed("update")
        return precision.post_backward(loss, model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as of a model that has logged, takes no steps."""
        kept = ("trainer", "between", "loader", "batches", "_manual")
        return {name: value for name, value in super().__getstate__().items() if name not in kept}
