"""What `self.log` has gathered."""

from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor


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
