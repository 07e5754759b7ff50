"""All use of Lightning's and torch's private parts. `tests/resume/test_internals.py` fails when they change.

Lightning's own restart guesses from its counters what has been done, and so drops validations and plateau
steps. Here its loops never learn that they resume: they begin an ordinary epoch and are moved forward in it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, fields
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.overrides.distributed import UnrepeatedDistributedSampler
from pytorch_lightning.trainer.connectors.data_connector import _parse_num_batches
from pytorch_lightning.trainer.states import RunningStage
from pytorch_lightning.utilities import CombinedLoader, rank_zero_only
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.hooks import replaced, wrapped
from samestep.resume.position import Phase, Position

# Attributes that belong to one process: ModelCheckpoint's clock, and what torch and torchmetrics keep for speed.
NOT_STATE = {"_last_time_checked", "_flat_weight_refs", "_flat_weights", "_device", "_compiled_call_impl"}
NOT_STATE |= {"_initialize_hook", "_load_hook"}  # of a lazy layer


def set_rank(rank: int) -> None:
    """Lightning reads the rank when it is imported, which is before the ranks are forked."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def take_over(trainer: Trainer) -> None:
    """Switch off what would break an exact stop."""
    # Its SIGTERM handler runs a collective, which hangs; its check of that flag waits for the device each step.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def without_own_resume(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning would load what `OnExceptionCheckpoint` or its SLURM handler has saved."""
    return replaced(trainer._checkpoint_connector, "_select_ckpt_path", lambda *_, **__: None)


def around(trainer: Trainer, part: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within the block, Lightning calls `wrapper(run, *args)` for this part of a fit. No hook is around them."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    owner, name = {
        "train start": (fit, "on_run_start"),  # with all `on_train_start` hooks
        "train end": (fit, "on_run_end"),
        "train loaders": (fit, "setup_data"),
        "val loaders": (epoch.val_loop, "setup_data"),
        "epoch": (epoch, "on_run_start"),  # after all `on_train_epoch_start` hooks
        "epoch end": (fit, "on_advance_end"),
        "batch end": (trainer._logger_connector, "update_train_step_metrics"),  # after all its hooks
        "validation": (epoch.val_loop, "run"),
    }[part]
    return wrapped(owner, name, wrapper)


# The loops' counters.


def counters(trainer: Trainer) -> dict[str, int]:
    loop = trainer.fit_loop.epoch_loop
    return {
        "epoch": trainer.current_epoch,
        "batch": loop.batch_progress.current.ready,
        "step": trainer.global_step,
        "batches_in_all": loop.total_batch_idx + 1,
        "logger_step": loop._batches_that_stepped,
    }


def position(trainer: Trainer, epoch: int, batch: int, phase: Phase) -> Position:
    return Position(phase=phase, **counters(trainer) | {"epoch": epoch, "batch": batch})


def set_counters(trainer: Trainer, values: dict[str, int]) -> None:
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    steps: Any = loop.automatic_optimization.optim_progress.optimizer.step
    if not trainer.lightning_module.automatic_optimization:
        steps = loop.manual_optimization.optim_step_progress
    trackers = [
        (fit.epoch_progress.total, "epoch"),
        (fit.epoch_progress.current, "epoch"),
        (steps.total, "step"),
    ]
    trackers += [(loop.batch_progress.current, "batch"), (loop.batch_progress.total, "batches_in_all")]
    for tracker, name in trackers:
        for field in fields(tracker):
            setattr(tracker, field.name, values[name])
    loop._batches_that_stepped = values["logger_step"]


def move_to(trainer: Trainer, at: Position, on_arrival: Callable[[], None]) -> None:
    """Make the fit that is about to start go on from `at`. `on_arrival` runs once the epoch's start hooks have."""
    in_validation, once = at.phase in ("validation", "validated"), ExitStack()
    # At `max_steps` the epoch would not begin, and the last step's validation would be lost. So count one step too
    # few until it has begun.
    set_counters(trainer, asdict(at) | {"step": at.step - in_validation})

    def arrive(begin_epoch: Callable[[Any], None], fetcher: Any) -> None:
        once.close()
        loop = trainer.fit_loop.epoch_loop
        begin_epoch(fetcher)
        set_counters(trainer, asdict(at))
        fetcher.fetched = at.batch
        fetcher.done = loop.batch_progress.is_last_batch = at.batch == fetcher.length
        on_arrival()
        if in_validation:  # do what follows the last batch: its validation, if that is not done, and so on
            loop._skip_next_val = at.phase == "validated"
            loop.on_advance_end(fetcher)

    once.enter_context(around(trainer, "epoch", arrive))


def count_a_batch_as_one_step(trainer: Trainer) -> None:
    """Under manual optimisation, Lightning counts each optimiser's steps."""
    loop: Any = trainer.fit_loop.epoch_loop.manual_optimization
    loop._on_before_step = loop._on_after_step = lambda: None
    on_run_end = loop.on_run_end

    def count() -> Any:
        loop.optim_step_progress.increment_ready()
        loop.optim_step_progress.increment_completed()
        return on_run_end()

    loop.on_run_end = count


def stepping_schedulers(trainer: Trainer) -> AbstractContextManager[None]:
    """Within the block, Lightning steps the schedulers under manual optimisation too."""

    def step(update: Callable[..., None], **options: Any) -> None:
        with replaced(trainer.lightning_module, "_automatic_optimization", True):
            update(**options)

    return wrapped(trainer.fit_loop.epoch_loop, "_update_learning_rates", step)


def skips_backward(trainer: Trainer) -> bool:
    """So it does in the epoch in which `StochasticWeightAveraging` renews BatchNorm's statistics."""
    return trainer.fit_loop._skip_backward


def loop_settings(trainer: Trainer) -> dict[str, str]:
    """Those that hooks are known to change."""
    names = (
        "accumulate_grad_batches",
        "gradient_clip_val",
        "max_epochs",
        "max_steps",
        "num_training_batches",
    )
    names += ("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch")  # type: ignore[assignment]
    values = {name: getattr(trainer, name, None) for name in names} | {"backward": skips_backward(trainer)}
    return {f"trainer.{name}": str(value) for name, value in values.items()}


# The loaders.


def _fetcher(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def epoch_length(trainer: Trainer) -> int:
    """In batches, within `limit_train_batches`."""
    return _fetcher(trainer).length if _fetcher(trainer) else 0


def follow_length(trainer: Trainer, batches: int) -> None:
    """Lightning takes a loader's length once. It would cut a longer epoch short, and not validate a shorter one."""
    loop: Any = trainer.fit_loop
    limit = _parse_num_batches(RunningStage.TRAINING, batches, trainer.limit_train_batches)
    if [limit] != loop._combined_loader.limits:
        loop._combined_loader.limits, loop.max_batches = [limit], limit
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(limit * trainer.val_check_interval))
        iter(loop._data_fetcher)


def makes_loaders(trainer: Trainer, kind: str) -> bool:
    """Whether Lightning is about to ask for new ones. `kind` is "train" or "val"."""
    fit, val = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    if kind == "train":
        return bool(fit._should_reload_train_dl)
    return val._combined_loader is None or val._should_reload_val_dl


def make_loaders(trainer: Trainer, kind: str) -> None:
    loop: Any = trainer.fit_loop if kind == "train" else trainer.fit_loop.epoch_loop.val_loop
    loop._combined_loader, trainer.validating = None, kind == "val"
    loop.setup_data()
    trainer.training = True


# Checkpoints.


def dump(trainer: Trainer) -> dict[str, Any]:
    """Lightning's checkpoint, in memory."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def call_on_load_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(trainer.lightning_module, "_current_fx_name", "on_load_checkpoint"):
        trainer.lightning_module.on_load_checkpoint(checkpoint)


def restore_datamodule(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_datamodule()


def restore_callbacks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_callbacks()


def restore_optimizers(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """With the schedulers and the loss scale."""
    with replaced(connector := trainer._checkpoint_connector, "_loaded_checkpoint", checkpoint):
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()


def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """All of Lightning's entries but the loops."""
    call_on_load_checkpoint(trainer, checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
    for restore_part in (restore_datamodule, restore_callbacks, restore_optimizers):
        restore_part(trainer, checkpoint)


def unsaved_buffers(module: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Its own dict of buffers, and the names of those that its `state_dict` leaves out."""
    return module._buffers, sorted(module._non_persistent_buffers_set & module._buffers.keys())


def hooks_of(module: nn.Module) -> dict[str, Any]:
    """Pruning and `weight_norm` work through these."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += module._backward_hooks.values()
    for parameter in module.parameters(recurse=False):
        hooks += (parameter._backward_hooks or {}).values()
    return {f"hook {number}": type(hook) for number, hook in enumerate(hooks)}


def reduction_of(metric: Metric, state: str) -> str:
    """How it joins the ranks' values of this state, such as "sum"."""
    return getattr(metric._reductions.get(state), "__name__", "").removeprefix("dim_zero_")


# DDP.


def ddp_options(trainer: Trainer) -> dict[str, Any]:
    """The arguments with which the strategy will build DDP. They may still be changed."""
    return getattr(trainer.strategy, "_ddp_kwargs", {})


def start_method(trainer: Trainer) -> str:
    return getattr(trainer.strategy, "_start_method", "")


def rebuild_ddp(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    strategy.model.reducer._remove_autograd_hooks()
    strategy.model = trainer.lightning_module
    strategy.configure_ddp()


def settle_buckets(ddp: Any) -> None:
    """DDP regroups its buckets after a process's first step. From three ranks on, that changes the order of the
    sums, and so the rounding of the first step after a resume. This has it regroup them now, and once for all.
    """
    if ddp.find_unused_parameters or ddp.static_graph or ddp.process_group.size() < 3:
        return
    parameters = [each for each in ddp._module_parameters if each.requires_grad]
    if any(getattr(layer, "sparse", False) is True for layer in ddp.modules()) or ddp._comm_hooks:
        ddp.reducer._push_all_rebuilt_params()
    else:  # a backward pass, so that the last layers come first, and are sent while the others are worked on
        pending = [each.grad if each.grad is None else each.grad.clone() for each in parameters]
        views = [each.view_as(each) for each in parameters]
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        torch.autograd.backward(views, [each.new_zeros(()).expand_as(each) for each in views])
        for parameter, gradient in zip(parameters, pending, strict=True):
            parameter.grad = gradient
    ddp.reducer._rebuild_buckets()


# What `self.log` has gathered.


def latest_logged(trainer: Trainer) -> dict[str, Tensor]:
    latest = trainer._logger_connector._callback_metrics.items()
    return {name: torch.as_tensor(value).detach().cpu() for name, value in latest}


def logged_by_step(trainer: Trainer) -> dict[str, Tensor]:
    """The latest of all that training logs by step. A value that was not logged again stays the same object."""
    found = {}
    for metric in trainer.fit_loop.epoch_loop._results.values():
        if metric.meta.on_step and metric.meta.logger and torch.is_tensor(metric._forward_cache):
            found[metric.meta.forked_name(on_step=True)] = metric._forward_cache
    return found


@contextmanager
def without_logging(trainer: Trainer, owner: Any) -> Iterator[None]:
    """For a hook of the model or of a callback that is called again. It saves no checkpoint either."""

    def nothing(*_: Any, **__: Any) -> None:
        pass

    with ExitStack() as stack:
        for each in (trainer.lightning_module, owner):
            stack.enter_context(replaced(each, "log", nothing))
        stack.enter_context(replaced(trainer, "save_checkpoint", nothing))
        stack.enter_context(replaced(trainer, "_loggers", [DummyLogger() for _ in trainer.loggers]))
        yield


def logged(trainer: Trainer) -> dict[str, Any]:
    """What `self.log` has gathered on this rank: the latest values, and the epoch's running reductions."""
    running = []
    for metric in trainer.fit_loop.epoch_loop._results.values():
        meta = metric.meta
        if metric.has_reset or (metric.is_tensor and not meta.on_epoch):
            continue
        kept = ("name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
        entry = {"hook": meta.fx, "options": {key: getattr(meta, key) for key in kept}}
        if metric.is_tensor:
            reductions = ("mean", "sum", "max", "min")
            reduction = next(name for name in reductions if getattr(meta, f"is_{name}_reduction"))
            entry["options"] |= {"reduce_fx": reduction, "sync_dist": meta.sync.should}
            entry["options"]["rank_zero_only"] = meta.sync.rank_zero_only
            count = torch.as_tensor(getattr(metric, "cumulated_batch_size", 0)).item()
            running.append(entry | {"value": metric.value.to("cpu", copy=True), "count": count})
        else:  # a torchmetrics object, which Lightning will compute and reset at the epoch's end
            running.append(entry | {"metric": meta.metric_attribute})
    return {"latest": latest_logged(trainer), "running": running}


def restore_logged(trainer: Trainer, state: dict[str, Any]) -> None:
    module, connector = trainer.lightning_module, trainer._logger_connector
    results = trainer.fit_loop.epoch_loop._results
    connector._first_loop_iter = False if state["running"] else None  # or the next batch would reset them
    for entry in state["running"]:
        module._current_fx_name, options = entry["hook"], {"on_epoch": True} | entry["options"]
        if "metric" in entry:
            kept: Any = module.get_submodule(entry["metric"])
            module.log(value=kept, metric_attribute=entry["metric"], **options)
            continue
        value = entry["value"].to(module.device)
        module.log(value=value, batch_size=1, **options)
        metric = results[f"{entry['hook']}.{options['name']}"]
        metric.value, metric.cumulated_batch_size = value, torch.tensor(entry["count"], device=module.device)
        if (last_step := state["latest"].get(metric.meta.forked_name(on_step=True))) is not None:
            metric._forward_cache = last_step.to(module.device)  # not the running sum that was just logged
    module._current_fx_name = None
    connector._callback_metrics.update(state["latest"])

    # Whether a value is synchronised depends on the devices, which may be others now. Lightning would take the
    # difference for a mistake, so each restored value adopts the way in which it is next logged.
    restored = dict(results)

    @torch.compiler.disable
    def log(hook: str, name: str, value: Any, **options: Any) -> None:
        if (metric := restored.pop(f"{hook}.{name}", None)) is not None:
            function, should, group = (
                options[key] for key in ("sync_dist_fn", "sync_dist", "sync_dist_group")
            )
            metric.meta.sync = type(metric.meta.sync)(
                function, should, options["rank_zero_only"], _group=group
            )
        type(results).log(results, hook, name, value, **options)

    if restored:
        results.log = log


# What a script's Trainer says.


def move_to_devices(trainer: Any, accelerator: str, count: int, folder: Path) -> None:
    """For a trial: give a Trainer that has not run yet other devices, whose ranks exist already, and another folder."""
    old, options = trainer._accelerator_connector, ddp_options(trainer)
    environments = import_module(f"{type(old).__module__.partition('.trainer.')[0]}.plugins.environments")
    environment = environments.TorchElasticEnvironment() if count > 1 else environments.LightningEnvironment()
    trainer._accelerator_connector = type(old)(
        devices=count,
        accelerator=accelerator,
        strategy="ddp" if count > 1 else "auto",
        plugins=[trainer.precision_plugin, environment],
        sync_batchnorm=old._layer_sync is not None,
        use_distributed_sampler=old.use_distributed_sampler,
    )
    ddp_options(trainer).update(options)
    trainer._default_root_dir = str(folder)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module, "_orig_mod")


def mode_of(loader: CombinedLoader) -> str:
    return loader._mode


def splits_batches(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def is_for_prediction(sampler: object) -> bool:
    """Whether Lightning has chosen this sampler for `Trainer.predict`, in which no sample may come twice."""
    return isinstance(sampler, UnrepeatedDistributedSampler)
