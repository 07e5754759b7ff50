"""All use of Lightning's private parts. `tests/resume/test_internals.py` fails when they change.

Lightning's own restart guesses from its counters what has been done, and so drops validations and plateau
steps. Here its loops never learn that they resume: they begin an ordinary epoch and are moved forward in it.
"""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.overrides.distributed import UnrepeatedDistributedSampler
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.connectors.logger_connector.result import _Sync
from pytorch_lightning.utilities import CombinedLoader, rank_zero_only

from samestep.resume.state import Phase, Position


def position(trainer: Trainer, epoch: int, batch: int, phase: Phase) -> Position:
    loop = trainer.fit_loop.epoch_loop
    batches_in_all, logger_step = loop.total_batch_idx + 1, loop._batches_that_stepped
    return Position(epoch, batch, phase, trainer.global_step, batches_in_all, logger_step)


def set_rank(rank: int) -> None:
    """Lightning reads the rank when it is imported, which is before the ranks are forked."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def take_over(trainer: Trainer) -> None:
    """Switch off what would break an exact stop."""
    # Its SIGTERM handler runs a collective, which hangs; its check of that flag waits for the device each step.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    if isinstance(trainer.strategy, DDPStrategy):
        # Otherwise DDP regroups its buckets after a process's first step. From three ranks on, that changes the
        # order of the sums, and so the rounding of the first step after a resume.
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def dump(trainer: Trainer) -> dict[str, Any]:
    """Lightning's checkpoint, in memory."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Restore everything but the loops: model, datamodule, callbacks, optimisers, schedulers and loss scale."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = {key: value for key, value in checkpoint.items() if key != "loops"}
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_training_state()
    connector._loaded_checkpoint = {}


def move_to(trainer: Trainer, at: Position, on_arrival: Callable[[], None]) -> None:
    """Make the fit that is about to start go on from `at`.

    `on_arrival` runs once the epoch's start hooks have, and before anything else.
    """
    loop = trainer.fit_loop.epoch_loop
    steps = loop.automatic_optimization.optim_progress.optimizer.step
    if not trainer.lightning_module.automatic_optimization:
        steps = loop.manual_optimization.optim_step_progress
    in_validation = at.phase in ("validation", "validated")
    trainer.fit_loop.epoch_progress.increment_by(at.epoch)
    loop.batch_progress.total.increment_by(at.batches_in_all)
    loop._batches_that_stepped = at.logger_step
    # At `max_steps` the fit would not start at all, and the last step's validation would be lost. So count one
    # step too few until it has started.
    held_back = 1 if in_validation else 0
    steps.total.increment_by(at.step - held_back)

    def on_run_start(fetcher: Any) -> None:
        del loop.on_run_start  # this override is for one epoch only; the next line calls Lightning's own
        loop.on_run_start(fetcher)
        steps.total.increment_by(held_back)
        fetcher.fetched = at.batch
        fetcher.done = loop.batch_progress.is_last_batch = at.batch == trainer.num_training_batches
        loop.batch_progress.current.increment_by(at.batch)
        on_arrival()
        if in_validation:  # do what follows the last batch: its validation, if that is not done, and so on
            loop._skip_next_val = at.phase == "validated"
            loop.on_advance_end(fetcher)

    loop.on_run_start = on_run_start  # type: ignore[method-assign,assignment]


def logged(trainer: Trainer) -> dict[str, Any]:
    """What `self.log` has gathered on this rank: the latest values, and the epoch's running reductions."""
    running = []
    for metric in trainer.fit_loop.epoch_loop._results.values():
        meta = metric.meta
        if metric.is_tensor and meta.on_epoch and not metric.has_reset:
            reductions = ("mean", "sum", "max", "min")
            reduction = next(name for name in reductions if getattr(meta, f"is_{name}_reduction"))
            kept = ("name", "prog_bar", "logger", "on_step", "add_dataloader_idx")
            options = {key: getattr(meta, key) for key in kept} | {"reduce_fx": reduction}
            options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
            count = torch.as_tensor(getattr(metric, "cumulated_batch_size", 0)).item()
            running.append({"hook": meta.fx, "options": options, "value": metric.value.cpu(), "count": count})
    latest = trainer._logger_connector._callback_metrics.items()
    return {"latest": {name: torch.as_tensor(value).cpu() for name, value in latest}, "running": running}


def restore_logged(trainer: Trainer, state: dict[str, Any]) -> None:
    module, connector = trainer.lightning_module, trainer._logger_connector
    for entry in state["running"]:
        module._current_fx_name = entry["hook"]
        value = entry["value"].to(module.device)
        module.log(value=value, on_epoch=True, batch_size=1, **entry["options"])
        metric = trainer.fit_loop.epoch_loop._results[f"{entry['hook']}.{entry['options']['name']}"]
        metric.value, metric.cumulated_batch_size = value, torch.tensor(entry["count"], device=module.device)
        if (last_step := state["latest"].get(metric.meta.forked_name(on_step=True))) is not None:
            metric._forward_cache = last_step.to(module.device)  # not the running sum that was just logged
        connector._first_loop_iter = False  # or the next batch would reset them
    module._current_fx_name = None
    connector._callback_metrics.update(state["latest"])

    # Whether a value is synchronised depends on the devices, which may be others now. Lightning would take the
    # difference for a mistake, so each restored value adopts the way in which it is next logged.
    results = trainer.fit_loop.epoch_loop._results
    restored = dict(results)

    @torch.compiler.disable
    def log(hook: str, name: str, value: Any, **options: Any) -> None:
        if (metric := restored.pop(f"{hook}.{name}", None)) is not None:
            function, should, group = (
                options[key] for key in ("sync_dist_fn", "sync_dist", "sync_dist_group")
            )
            metric.meta.sync = _Sync(function, should, options["rank_zero_only"], _group=group)
        type(results).log(results, hook, name, value, **options)

    if restored:
        results.log = log


def mode_of(loader: CombinedLoader) -> str:
    return loader._mode


def splits_batches(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def is_for_prediction(sampler: object) -> bool:
    """Whether Lightning has chosen this sampler for `Trainer.predict`, in which no sample may come twice."""
    return isinstance(sampler, UnrepeatedDistributedSampler)
