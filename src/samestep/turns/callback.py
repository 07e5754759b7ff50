"""`OnVirtualDevices`, the callback that makes Lightning's steps those of DDP on the loader's virtual devices.

Lightning has no hook around a step, and `samestep.fit` must work with the user's own strategy. So for as long as
a fit or a test lasts, this wraps the public methods through which the Trainer runs a step and its backward pass.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from samestep.data.loader import Loader
from samestep.data.source import leaves
from samestep.elastic import messages
from samestep.elastic.dropout import row_dropout
from samestep.elastic.exchange import weighted_mean
from samestep.elastic.ranks import Ranks
from samestep.errors import RunError, UserError
from samestep.hooks import replaced, wrapped
from samestep.lightnings import acting_callbacks, has_hook
from samestep.turns import internals
from samestep.turns.batches import Batches
from samestep.turns.collected import Collected
from samestep.turns.logs import mean_terms
from samestep.turns.observer import Observer
from samestep.turns.obstacles import fetches_its_own
from samestep.turns.passes import Habits, Passes, sharding_of
from samestep.turns.record import DeviceRecord
from samestep.turns.step import StepInTurns
from samestep.turns.uneven_metrics import gathering_uneven_lists

log = logging.getLogger(__name__)

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class OnVirtualDevices(Callback):
    """Put it before the user's callbacks.

    `compiled` says that the loss goes through `torch.compile`. `say` gets the line on how the work is dealt;
    without it, nothing is warned of either. `script` is true under `samestep.fit`. No model or hook sees a batch of
    the `skip_steps`, which count as steps all the same.
    """

    def __init__(
        self,
        record: DeviceRecord | None = None,
        compiled: bool = False,
        say: Callable[[str], None] | None = log.info,
        script: bool = False,
        skip_steps: Sequence[range] = (),
    ) -> None:
        self.observer = Observer(record or DeviceRecord(), compiled, say)
        self.habits, self.script, self.skip_steps = Habits(compiled), script, skip_steps
        self.loader: Loader | None = None  # of the latest batch
        self._cleanup, self._until_batch_end = ExitStack(), ExitStack()
        self._skips = False  # whether the latest training batch is one of `skip_steps`
        self._gradients: list[tuple[Tensor, Tensor]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, strategy, precision = trainer, trainer.strategy, trainer.precision_plugin
        if not trainer.is_global_zero:
            self.observer.say = None
        self._lightnings_backward = precision.backward
        if trainer.world_size > 1:
            self._cleanup.enter_context(gathering_uneven_lists())
        self.batches: Batches | None = None
        if fetches_its_own(pl_module):  # then Lightning calls the hooks before there is a batch
            if self.skip_steps:
                raise UserError("resume.skip_steps needs a training_step that takes a batch. Leave it out.")
            return
        self.batches = Batches(trainer, self._cleanup)
        self.habits.overlap &= not has_hook(pl_module, "backward")  # it may look at the gradients
        wrap = self._cleanup.enter_context
        for kind, name in _STEPS.items():
            wrap(replaced(strategy, name, partial(self._step, kind, getattr(strategy, name))))
        wrap(replaced(strategy, "reduce", self._exact(strategy.reduce)))
        wrap(replaced(precision, "backward", self._backward))
        wrap(internals.skipping(trainer))
        for owner in (pl_module, *acting_callbacks(trainer)) if self.skip_steps else ():
            for name in (name for name in _BATCH_HOOKS if has_hook(owner, name)):
                wrap(wrapped(owner, name, self._unless_skipped))
        # A tensor made in inference mode does not tell whether a hook has changed it.
        wrap(replaced(trainer.test_loop, "inference_mode", False))

    def _unless_skipped(self, hook: Callable[..., Any], *args: Any) -> Any:
        """A hook expects a loss, and a skipped step has none."""
        return None if self._skips else hook(*args)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._until_batch_end.close()
        self._cleanup.close()

    on_exception = teardown

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        record = self.observer.record
        loader.learnt.unbatched, loader.learnt.time_first = set(record.unbatched), set(record.time_first)
        # BatchNorm fails on a single row.
        loader.needs_pairs = any(hasattr(layer, "running_mean") for layer in pl_module.modules())

    # Before a step. Whatever runs once per step draws the same random numbers on all ranks.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._skips = any(trainer.global_step in steps for steps in self.skip_steps)
        self._begin(trainer.train_dataloader, 0)
        if self.loader is not None:
            self.observer.note_devices(self.loader.devices, trainer.global_step)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        self._begin([loader for _, loader in leaves(loaders)][dataloader_idx], dataloader_idx)

    on_test_batch_start = on_validation_batch_start

    def _begin(self, loader: Any, dataloader_idx: int) -> None:
        if self.batches is None:
            return
        self.loader = loader
        self.batches.begin(loader, dataloader_idx)
        loader.reseed("hooks")
        if loader.devices.takes_turns:
            internals.weigh_logs_by(self.trainer, sum(loader.step.rows_by_device.values()))
        if not self.trainer.sanity_checking:
            self.observer.describe(loader)

    # The step.

    def _step(self, kind: str, lightnings_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """`kind` is "train", "val" or "test"."""
        loader = self.loader
        assert loader is not None
        if kind == "train" and self._skips:
            loader.reseed("after")
            warnings.filterwarnings("ignore", "`training_step` returned `None`")  # it was not called
            if self.trainer.lightning_module.automatic_optimization:
                raise internals.Skipped
            return None
        # With fixed virtual devices, torch's own dropout is the same on any ranks.
        if not loader.devices.fixed:
            self._until_batch_end.enter_context(row_dropout(self.trainer.lightning_module, self.script))
        with _explained(loader):
            if loader.devices.takes_turns:
                output = self._in_turns(kind, batch, args)
            elif kind == "train":
                output = self._with_all_ranks_terms(self._forward(kind, lightnings_step, args, batch))
            else:
                # What a metric gathers from a placeholder does not count.
                before = None if loader.step.weight else Collected([*self.trainer.lightning_module.modules()])
                output = self._forward(kind, lightnings_step, args, batch)
                if before:
                    before.restore(only_metrics=True)
        self.observer.end_step(self.trainer, loader, kind)
        loader.reseed("after")
        if kind != "train":  # otherwise backward is still to come, and may run checkpointed layers again
            self._until_batch_end.close()
        elif self.trainer.lightning_module.automatic_optimization and self._is_skipped(output):
            raise internals.Skipped
        return output

    def _is_skipped(self, output: Any) -> bool:
        """Whether no device has a loss. Under plain DDP, only a `Task`'s ranks know that of each other."""
        assert self.loader is not None
        if not (isinstance(output, dict) and output.get("terms") == {}):
            return output is None and self.loader.devices.takes_turns
        # Accumulated gradients are still to be averaged, which a backward pass of nothing does.
        trainer, first = self.trainer, self.loader.step.batch % self.trainer.accumulate_grad_batches == 0
        return (
            "loss" not in output
            or first
            or all(each.grad is None for each in trainer.lightning_module.parameters())
        )

    def _forward(self, kind: str, step: Callable[..., Any], args: tuple[Any, ...], batch: Any) -> Any:
        assert self.loader is not None
        self.loader.reseed("forward", self.loader.step.device)
        with (
            self.observer.watching(self.trainer, self.loader, kind),
            replaced(self.loader.scope, "in_step", True),
        ):
            return step(batch, *args)

    def _in_turns(self, kind: str, batch: Any, args: tuple[Any, ...]) -> Any:
        """This calls the model itself and not DDP around it, whose all-reduce is not wanted."""
        trainer, model = self.trainer, self.trainer.lightning_module
        precision, backward = getattr(trainer.precision_plugin, f"{kind}_step_context"), None
        assert self.loader is not None and self.batches

        sharded = sharding_of(trainer, self.loader)

        def models_step(*args: Any) -> Any:
            with precision():
                step = partial(getattr(model, _STEPS[kind]), *args)
                return sharded.take_turn(kind, step) if sharded else step()

        if kind == "train":
            backward = partial(self._lightnings_backward, model=model, optimizer=trainer.optimizers[0])
            self._free_old_gradients(self.loader.step.batch)
        forward = partial(self._forward, kind, models_step, args)
        passes = Passes(trainer, self.loader, self.habits, backward)
        output = StepInTurns(trainer, self.batches, passes, forward, precision).run(batch)
        self._gradients = passes.gradients
        if sharded:
            sharded.end_step()
        return output

    def _free_old_gradients(self, batch_idx: int) -> None:
        """Lightning does so only between forward and backward, which is after all the turns."""
        trainer = self.trainer
        begins_step = batch_idx % trainer.accumulate_grad_batches == 0
        if begins_step and not has_hook(trainer.lightning_module, "optimizer_zero_grad"):
            trainer.optimizers[0].zero_grad()

    def _backward(self, loss: Tensor, model: LightningModule, *args: Any, **kwargs: Any) -> None:
        loader = self.loader
        assert loader is not None
        if loader.devices.takes_turns and model.automatic_optimization:
            # The turns have run backward already. Only now has Lightning cleared the old gradients.
            for parameter, gradient in self._gradients:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            self._gradients = []
        else:
            # DDP weighs all ranks alike, also where a batch gives some more rows than others.
            if loader.step.weight != 1:
                loss = loss * loader.step.weight
            with _explained(loader):
                self._lightnings_backward(loss, model, *args, **kwargs)
        if model.automatic_optimization:
            loader.reseed("update")

    def on_train_batch_end(self, *_: Any) -> None:
        self._until_batch_end.close()

    def _with_all_ranks_terms(self, output: Any) -> Any:
        """Under plain DDP, a `Task` with a plain `.mean()` would report the loss of rank zero's rows alone."""
        assert self.loader is not None
        devices, step = self.loader.devices, self.loader.step
        if devices.count == 1 or self.script:
            return output
        own = {step.device: output.get("terms", {}) if isinstance(output, dict) else {}}
        everyones = messages.all_gather(
            devices.ranks, own, self.trainer.strategy.root_device, "the step's logs"
        )
        terms = mean_terms({index: everyones[index] for index in step.rows_by_device}, step.rows_by_device)
        if isinstance(output, dict) and "terms" in output:
            return output | {"terms": terms}
        return output

    def _exact(self, lightnings_reduce: Callable[..., Any]) -> Callable[..., Any]:
        """For `sync_dist=True` outside a step. Lightning's mean of three equal values may not be that value."""

        def reduce(value: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
            ranks, device = Ranks.world(), self.trainer.strategy.root_device
            in_turns = self.loader is not None and self.loader.devices.takes_turns
            if self.loader is not None and in_turns and self.loader.scope.in_step:
                self.observer.note_obstacle(self.loader, "its step calls trainer.strategy.reduce")
            averages = group is None and reduce_op in ("mean", "avg") and isinstance(value, Tensor)
            if not (in_turns and averages and self.trainer.world_size > 1):
                return lightnings_reduce(value, group=group, reduce_op=reduce_op)
            values = messages.all_gather(ranks, {ranks.rank: value}, device, "sync_dist")
            return weighted_mean([*values.values()], [1] * len(values)).to(value)

        return reduce  # a plain function, since Lightning makes deep copies of whatever a method belongs to


@contextmanager
def _explained(loader: Loader) -> Iterator[None]:
    """Failures that have to do with how the batch is cut."""
    try:
        yield
    except Exception as error:
        count, rows = loader.devices.count, max(loader.step.rows_by_device.values())
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            way_out = (
                f"Start a run with virtual_devices={2 * count} or more, which takes the same global batch in "
                "smaller turns. If your batch size counts per device, lower it by the same factor."
            )
            if rows == 1:
                way_out = "virtual_devices cannot cut a batch finer. Try mixed precision or activation checkpointing."
            raise RunError(
                f"The device ran out of memory with {rows} rows at a time. {way_out}\n{error}"
            ) from error
        if "to mark a variable ready only once" in str(error) or "Expected to have finished reduction" in str(
            error
        ):
            is_twice = "only once" in str(error)
            error.add_note(
                f"In a run, DDP's option is trainer.find_unused_parameters={str(not is_twice).lower()}."
                + " Activation checkpointing can also pass use_reentrant=False." * is_twice
            )
        if "Expected more than 1 value per channel" in str(error) and count > 1:
            raise UserError(
                f"Batch {loader.step.batch} has {sum(loader.step.rows_by_device.values())} rows for {count} "
                "virtual devices, and BatchNorm needs two on each. Raise the batch size or lower virtual_devices. "
                "If it is the last batch, drop it with sampler.drop_last=true."
            ) from error
        if (
            len(sizes := set(loader.step.rows_by_device.values())) > 1
            or len(loader.step.rows_by_device) < count
        ):
            error.add_note(
                f"This batch gives its {count} virtual devices from {min(sizes)} to {max(sizes)} rows, or none. If "
                "the model needs even shares, drop the last batch and choose a batch size that they divide."
            )
        raise
