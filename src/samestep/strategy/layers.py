"""The two kinds of layer that act as one over all devices: synchronised BatchNorm, and a lazy layer's first call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from samestep.strategy import internals
from samestep.system.devices.rows import concatenated, current
from samestep.system.hooks import wrapped


@contextmanager
def synchronised(layers: list[nn.Module], all_norms: bool) -> Iterator[None]:
    """torch's own `SyncBatchNorm` refuses CPU tensors. `all_norms` is Lightning's `sync_batchnorm`."""
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, internals.BATCH_NORM if all_norms else nn.SyncBatchNorm):
                stack.enter_context(wrapped(layer, "forward", partial(_forward, layer)))
        yield


@torch.compiler.disable
def _forward(layer: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if type(layer).forward is nn.SyncBatchNorm.forward:
        forward = partial(internals.BATCH_NORM.forward, layer)
    if not layer.training:
        return forward(*args, **kwargs)
    with _OverAllDevices():
        return forward(*args, **kwargs)


class _OverAllDevices(TorchFunctionMode):
    """The layer's own code runs, with any activation that a subclass adds."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    rows = current()
    assert rows is not None
    values, axes = input.to(torch.promote_types(input.dtype, torch.float32)), [0, *range(2, input.ndim)]
    variance, mean = torch.var_mean(values, axes, correction=0)
    count = torch.full_like(mean, 0 if rows.padding else input.numel() // input.shape[1])
    own = torch.stack([mean, variance, count])[None]
    means, variances, counts = concatenated("synchronised BatchNorm", own, rows.scope.devices).unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        unbiased = variance.detach() * total / (total - 1).clamp(min=1)
        running_var.lerp_(unbiased.to(running_var.dtype), momentum)
    by_channel = [-1, *[1] * (input.ndim - 2)]
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    normalised = (values - mean.view(by_channel)) * scale.view(by_channel)
    return (normalised if bias is None else normalised + bias.view(by_channel)).to(input.dtype)


@contextmanager
def initialised_for_all(
    layers: list[nn.Module], for_all: Callable[[str], AbstractContextManager[None]]
) -> Iterator[None]:
    """A lazy layer makes its weights within `for_all(a name for it)`, in the first turn that calls it."""

    def initialise(name: str, hook: Callable[..., None], *args: Any) -> None:
        with for_all(name):
            hook(*args)

    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            if isinstance(layer, LazyModuleMixin):
                stack.enter_context(
                    internals.around_initialisation(layer, partial(initialise, f"layer {number}"))
                )
        yield
