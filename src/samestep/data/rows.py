"""A device's rows of a global batch, and the few operations that make a loss independent of the split."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from samestep.data.keys import Key, generator


@dataclass
class Rows:
    """Rows `start` to `stop` of a global batch of `total`.

    A device for which no row is left holds a `placeholder`, a copy of the first rows, so that it runs the
    same collectives as the others. `mean`, `gather` and evaluation leave it out.
    """

    key: Key
    start: int
    stop: int
    total: int
    split: bool = False  # whether other devices hold other rows
    placeholder: bool = False
    _draws: int = field(default=0, init=False, compare=False)

    def __len__(self) -> int:
        return self.stop - self.start

    def uniform(self, *shape: int) -> np.ndarray:
        """`[rows, *shape]` numbers in [0, 1), which depend only on the batch, the row and the call's turn."""
        self._draws += 1
        rng = generator(*self.key, "draw", self._draws)
        rng.bit_generator.advance(self.start * int(np.prod(shape)))  # type: ignore[attr-defined]
        return rng.random((len(self), *shape))

    def part(self, start: int, stop: int) -> "Rows":
        """Some of these rows, with their draws begun anew."""
        return replace(self, start=self.start + start, stop=self.start + stop)


_current: Rows | None = None


def current() -> Rows | None:
    """The rows that the model is working on, or None outside a step."""
    return _current


def set_current(rows: Rows | None) -> None:
    global _current
    _current = rows


class _SumOverDevices(torch.autograd.Function):
    # DDP averages over devices whose losses all depend on the sum, so its gradient is summed too.
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverDevices.apply(gradient)


@torch.compiler.disable
def mean(values: Tensor, counts: Tensor | None = None) -> Tensor:
    """The mean of `values` over the global batch. Rows are on the first axis.

    With `counts` (a mask, or the number of terms in each row's sum) it is `values.sum() / counts.sum()`, and
    0 if nothing counts.
    """
    rows = current()
    if values.ndim == 0:
        raise ValueError(
            "mean() takes a value per row, not a scalar: compute the loss with reduction='none'."
        )
    if rows is not None and rows.placeholder:
        values, counts = values[:0], None if counts is None else counts[:0]
    dtype = torch.promote_types(values.dtype, torch.float32)
    total = values.sum(dtype=dtype)
    count = total.new_full((), values.numel()) if counts is None else counts.sum(dtype=dtype)
    if rows is not None and rows.split:
        total, count = _SumOverDevices.apply(torch.stack([total, count]))
    return total / torch.where(count == 0, 1, count)


@torch.compiler.disable
def gather(values: Tensor) -> Tensor:
    """All rows of the global batch, in order and with gradients: for losses that compare rows."""
    rows = current()
    if rows is None or not rows.split:
        return values
    if len(values) != len(rows):
        raise ValueError(f"gather() takes one entry per row: got {len(values)} for {len(rows)} rows.")
    own = values[:0] if rows.placeholder else values
    # Summing zero-padded shares is exact, and unlike all_gather it needs no equal sizes.
    before, after = rows.start, rows.total - rows.start - len(own)
    padded = torch.cat([own.new_zeros(before, *own.shape[1:]), own, own.new_zeros(after, *own.shape[1:])])
    if padded.dtype == torch.bool:
        return _SumOverDevices.apply(padded.byte()).bool()
    return _SumOverDevices.apply(padded)


def rows_of(values: Tensor) -> Rows:
    """The rows on the first axis of `values`. A tensor with other things there counts as one whole."""
    rows = current()
    if rows is not None and values.ndim and len(values) % len(rows) == 0:
        return rows
    return Rows((), 0, 1, 1)


def _draw_like(draw: Callable[..., Tensor], values: Tensor) -> Tensor:
    rows = rows_of(values)
    drawn = draw(rows.total, values.numel() // len(rows), dtype=values.dtype, device=values.device)
    return drawn[rows.start : rows.stop].reshape(values.shape)


@torch.compiler.disable
def rand_like(values: Tensor) -> Tensor:
    """`torch.rand_like`, with each row's numbers the same on any number of devices."""
    return _draw_like(torch.rand, values)


@torch.compiler.disable
def randn_like(values: Tensor) -> Tensor:
    """`torch.randn_like`, with each row's numbers the same on any number of devices."""
    return _draw_like(torch.randn, values)
