"""A rank's rows of the global batch, and the operations that make a loss independent of how it is split."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from samestep.elastic.seeding import Key, generator


@dataclass
class Rows:
    """The rows that one rank holds: `start` to `stop` of a global batch of `total`.

    Within `with rows:` they are the current rows, to which `mean`, `gather` and dropout refer.

    A rank for which no row is left holds a `placeholder`, a copy of the first rows, so that it runs the same
    collectives as the others. `mean`, `gather` and evaluation leave it out.
    """

    key: Key
    start: int
    stop: int
    total: int
    split: bool = False  # whether other ranks hold other rows
    placeholder: bool = False
    _draws: int = field(default=0, init=False, compare=False)

    def __len__(self) -> int:
        return self.stop - self.start

    def __enter__(self) -> None:
        _entered.append(self)

    def __exit__(self, *exception: object) -> None:
        # Not `pop`: the block of an abandoned loader ends whenever that loader is garbage-collected.
        _entered[:] = [rows for rows in _entered if rows is not self]

    def uniform(self, *shape: int) -> np.ndarray:
        """`[rows, *shape]` random numbers in [0, 1). Each row gets the same ones on any number of devices."""
        self._draws += 1
        rng = generator(*self.key, "draw", self._draws)
        rng.bit_generator.advance(self.start * int(np.prod(shape)))  # type: ignore[attr-defined]
        return rng.random((len(self), *shape))

    def part(self, start: int, stop: int) -> "Rows":
        """Some of these rows. Their `uniform` starts again from its first call."""
        return replace(self, start=self.start + start, stop=self.start + stop)


_entered: list[Rows] = []


def current() -> Rows | None:
    """The rows that the model is working on, or None outside a step."""
    return _entered[-1] if _entered else None


class _AllReduce(torch.autograd.Function):
    """A sum over the ranks. Every rank's loss depends on it, so its gradient is summed over them too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)


@torch.compiler.disable
def mean(values: Tensor, counts: Tensor | None = None) -> Tensor:
    """The mean over the global batch, whichever devices hold its rows. Use it in place of `values.mean()`.

    >>> samestep.mean(torch.tensor([1.0, 2.0, 6.0]))
    tensor(3.)

    Rows are on the first axis. With `counts`, the number of terms in each row's sum, the result is
    `values.sum() / counts.sum()`, or 0 if nothing counts. To leave values out, set them to 0 and pass the mask:

    >>> valid = torch.tensor([True, True, False])
    >>> samestep.mean(torch.tensor([1.0, 2.0, 6.0]) * valid, valid)
    tensor(1.5000)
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
        total, count = _AllReduce.apply(torch.stack([total, count]))
    return total / torch.where(count == 0, 1, count)


@torch.compiler.disable
def gather(values: Tensor) -> Tensor:
    """All rows of the global batch, in order: an all-gather through which gradients flow.

    Use it for a loss that compares rows, such as a contrastive one. Here each row meets all 4:

    >>> features = torch.randn(4, 16)
    >>> (features @ samestep.gather(features).T).shape
    torch.Size([4, 4])
    """
    rows = current()
    if rows is None or not rows.split:
        return values
    if len(values) != len(rows):
        raise ValueError(f"gather() takes one entry per row: got {len(values)} for {len(rows)} rows.")
    own = values[:0] if rows.placeholder else values
    # Summing zero-padded parts is exact, and unlike all_gather it needs no equal sizes.
    before, after = rows.start, rows.total - rows.start - len(own)
    padded = torch.cat([own.new_zeros(before, *own.shape[1:]), own, own.new_zeros(after, *own.shape[1:])])
    if padded.dtype == torch.bool:
        return _AllReduce.apply(padded.byte()).bool()
    return _AllReduce.apply(padded)


def rows_of(values: Tensor) -> Rows:
    """The rows on the first axis of `values`. A tensor whose first axis is not the batch counts as one row."""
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
    """Uniform noise that is the same for each row on any number of devices. Use it for `torch.rand_like`.

    >>> keep = samestep.rand_like(torch.zeros(4, 10)) < 0.9
    >>> keep.shape
    torch.Size([4, 10])
    """
    return _draw_like(torch.rand, values)


@torch.compiler.disable
def randn_like(values: Tensor) -> Tensor:
    """Normal noise that is the same for each row on any number of devices. Use it for `torch.randn_like`.

    >>> images = torch.zeros(4, 3, 8, 8)
    >>> (images + 0.1 * samestep.randn_like(images)).shape
    torch.Size([4, 3, 8, 8])
    """
    return _draw_like(torch.randn, values)
