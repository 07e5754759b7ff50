"""The private parts of Lightning and torch that turns need. `tests/turns/test_internals.py` fails if they change."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from samestep.hooks import wrapped


def transfer(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """What Lightning's loops do with a batch after `convert_input`, `on_after_batch_transfer` included."""
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


class Skipped(Exception):
    """Raise it from a training step that has no loss on any rank."""


def skipping(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning takes None for such a step, but only on one rank."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def step(lightnings: Callable[..., Any], *args: Any) -> Any:
        try:
            return lightnings(*args)
        except Skipped:
            return loop.output_result_cls(None)

    return wrapped(loop, "_training_step", step)


def weigh_logs_by(trainer: Trainer, rows: int) -> None:
    """For what hooks log in this step. Lightning would count the rows of this rank's first turn."""
    assert trainer._results is not None
    trainer._results.batch_size = rows


def synchronises_batchnorm(trainer: Trainer) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def version(tensor: Tensor) -> tuple[int, int]:
    """It changes when the tensor is changed in place, or is given other data."""
    in_place = 0 if tensor.is_inference() else tensor._version
    return in_place, tensor.data_ptr() if tensor.layout == torch.strided else 0


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of them."""
    return module._buffers


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, in a few kernels."""
    if targets:
        torch._foreach_copy_(targets, sources)


def float_sums(metric: Metric) -> list[str]:
    """The names of its states that are floats, and that it adds up over batches and ranks."""
    summed = [name for name, how in metric._reductions.items() if how is dim_zero_sum]
    return [
        name
        for name in summed
        if torch.is_tensor(state := getattr(metric, name)) and state.is_floating_point()
    ]


def reductions(metric: Metric) -> dict[str, Any]:
    """By state, the function that joins the ranks' values, or None."""
    return metric._reductions


def gathering_by(metric: Metric, gather: Callable[..., None]) -> AbstractContextManager[None]:
    """Within the block, its `sync` calls `gather(its own way of gathering, *args)`."""
    return wrapped(metric, "_sync_dist", gather)


def forget_result(metric: Metric) -> None:
    """It keeps what `compute` gave until its next update."""
    metric._computed = None


def step_value(metric: Metric) -> Any:
    """What `self.log(metric, on_step=True)` reports: its value on the latest batch."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def allow_more_compilations(count: int) -> None:
    """Of each function. Beyond its limit, torch warns and runs the function uncompiled."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)
