"""The private parts of Lightning and torch that turns need. `tests/strategy/test_internals.py` fails if they change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from lightning_fabric.utilities import distributed, seed
from pytorch_lightning import Trainer
from pytorch_lightning.trainer import call
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from samestep.system.devices.world import real_group
from samestep.system.hooks import wrapped

NORM, BATCH_NORM = _NormBase, _BatchNorm


def transfer(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """What Lightning's loops do with a batch, `on_after_batch_transfer` included."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=dataloader_idx)


def seed_again() -> None:
    """From the seed of `seed_everything`, if that was called."""
    seed.reset_seed()


def all_gather(tensor: Tensor, group: ProcessGroup | None, sync_grads: bool) -> Tensor:
    """As Lightning's DDP does it, over the default group. So does the next."""
    return distributed._all_gather_ddp_if_available(tensor, group, sync_grads)


def all_reduce(tensor: Tensor, group: ProcessGroup | None, how: ReduceOp | str | None) -> Tensor:
    return distributed._sync_ddp_if_available(tensor, group, how)


def weigh_logs_by(trainer: Trainer, rows: int) -> None:
    """For what hooks log in this step. Lightning would count the rows of this rank's first turn."""
    assert trainer._results is not None
    trainer._results.batch_size = rows


def syncs_batch_norm(trainer: Trainer) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def lightning_optimizers(trainer: Trainer) -> list[Any]:
    """What `self.optimizers()` gives a step."""
    return trainer.strategy._lightning_optimizers


def version(tensor: Tensor) -> int:
    """It changes when the tensor is changed in place, unless that goes through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def set_versions(tensors: list[Tensor], versions: Iterable[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds its own values, as a subclass such as `DTensor` and a quantised tensor do not."""
    is_own = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_quantized
    return is_own and (tensor.is_cpu or tensor.is_cuda)


def can_copy_on_write(tensor: Tensor) -> bool:
    """Not if its memory is NumPy's, a file's, or shared with other processes."""
    if not is_plain(tensor):
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until either is written to."""
    return torch._lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Since its `copy_on_write`."""
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def end_copy_on_write(tensor: Tensor) -> None:
    """Once its copy is gone. Asking for its address gives it its memory back."""
    tensor.data_ptr()


def has_memory(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two are views of the same values."""
    return not is_plain(tensor) or (tensor.device == other.device and tensor.is_set_to(other))


def registries_of(module: nn.Module) -> list[dict[str, Any]]:
    """The module's own dicts of its layers, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


@contextmanager
def noting_assignments(note: Callable[[nn.Module, str, object], None]) -> Iterator[None]:
    """Call `note(layer, name, value)` before any layer's attribute is set."""
    torchs = nn.Module.__setattr__

    def assign(layer: nn.Module, name: str, value: Any) -> None:
        note(layer, name, value)
        torchs(layer, name, value)

    nn.Module.__setattr__ = assign  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Module.__setattr__ = torchs  # type: ignore[method-assign]


@contextmanager
def around_initialisation(layer: Any, around: Callable[..., None]) -> Iterator[None]:
    """If this lazy layer is first called within the block, it calls `around(its hook, *args)` to make its weights."""
    hooks, number = layer._forward_pre_hooks, getattr(getattr(layer, "_initialize_hook", None), "id", None)
    if hook := hooks.get(number):
        hooks[number] = partial(around, hook)
    try:
        yield
    finally:
        if number in hooks:
            hooks[number] = hook


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of them."""
    return module._buffers


def broadcast_all(tensors: list[Tensor]) -> None:
    """From rank zero, in a few messages."""
    torch.distributed._broadcast_coalesced(real_group(), tensors, 2**28, 0)


def broadcasts_buffers(strategy: object) -> bool:
    return getattr(strategy, "_ddp_kwargs", {}).get("broadcast_buffers", True) is not False


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one call, and on a GPU in a few kernels."""
    if set(map(type, targets)) == {Tensor} and not any(map(Tensor.is_conj, targets)):
        return torch._foreach_copy_(targets, sources)
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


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


def would_synchronise(metric: Metric) -> bool:
    """Whether `compute` would, as it does not for the value of one batch."""
    return metric._to_sync and not metric.dist_sync_on_step


def step_value(metric: Metric) -> Any:
    """What `self.log(metric, on_step=True)` reports: its value on the latest batch."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def allow_more_compilations(count: int) -> None:
    """Of each function. Beyond its limit, torch warns and runs the function uncompiled."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)
