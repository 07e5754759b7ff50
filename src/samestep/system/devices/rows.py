"""A device's rows of the global batch, and the operations that make a loss independent of how it is split."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import UserError
from samestep.system.devices import lockstep
from samestep.system.devices.noise import random_bits
from samestep.system.devices.ordered_sum import in_order
from samestep.system.devices.seeding import Key, derive_seed, generator
from samestep.system.devices.virtual import VirtualDevices


@dataclass
class Scope:
    """What the functions below share during one virtual device's turn."""

    devices: VirtualDevices = field(default_factory=VirtualDevices)
    tickets: dict[int, tuple["Rows", str]] = field(default_factory=dict)  # see `noise_bits`
    batch_wide: str = ""  # names a call that would give another result on a larger batch


@dataclass
class Rows:
    """The rows that one virtual device holds: `start` to `stop` of a global batch of `total`.

    Within `with rows:` they are the current rows, to which `mean`, `gather` and noise refer.

    A device for which no row is left holds `padding`, a copy of the first rows, so that it runs the same
    collectives as the others. `mean`, `gather` and evaluation leave it out.
    """

    is_machinery = True

    key: Key
    start: int
    stop: int
    total: int
    split: bool = False  # whether other devices hold other rows
    padding: bool = False
    scope: Scope = field(default_factory=Scope, compare=False, repr=False)
    may_shrink: bool = False  # whether a collate function may have left some out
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


def concatenated(what: str, part: Tensor, devices: VirtualDevices) -> Tensor:
    """Every virtual device's part, joined on the first axis. Gradients flow back to each."""
    meetings = lockstep.running() or lockstep.Meetings(devices, part.device)
    if not (lockstep.running() or devices.are_the_ranks):
        raise UserError(
            f"A hook calls {what}, but virtual devices that take turns meet only within a step. Call it there, and "
            "keep the result in an attribute for the hook."
        )
    return _Concatenate.apply(part, meetings, what)


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, meetings: lockstep.Meetings, what: str) -> Tensor:
        parts = meetings.meet(what, part.detach().clone(memory_format=torch.contiguous_format))
        if len(shapes := {tuple(each.shape[1:]) for each in parts}) > 1:
            raise UserError(
                f"{what} got rows of the shapes {' and '.join(map(str, sorted(shapes)))} from different virtual "
                "devices. Pad them to one fixed size, or pool them first."
            )
        ctx.meetings, ctx.what, ctx.sizes, ctx.own = meetings, what, [len(each) for each in parts], len(part)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, of_whole: Tensor) -> tuple[Tensor, None, None]:
        # A filler has given nothing, and gets the gradient of device 0.
        return _SumOfParts.apply(of_whole, ctx.meetings, ctx.what, ctx.sizes)[: ctx.own], None, None


class _SumOfParts(torch.autograd.Function):
    """This device's part of each device's whole, added up. Each of the two functions is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, meetings: lockstep.Meetings, what: str, sizes: list[int]) -> Tensor:
        ctx.meetings, ctx.what = meetings, what
        pieces = whole.detach().clone(memory_format=torch.contiguous_format).split(sizes)
        return in_order(meetings.deal(f"the gradient of {what}", pieces)).clone()

    @staticmethod
    def backward(ctx: Any, of_part: Tensor) -> tuple[Tensor, None, None, None]:
        return _Concatenate.apply(of_part, ctx.meetings, ctx.what), None, None, None


@torch.compiler.disable
def mean(values: Tensor, counts: Tensor | None = None, *, mask: Tensor | None = None) -> Tensor:
    """The mean over the global batch, whichever devices hold its rows. Rows are on the first axis.

    >>> samestep.mean(torch.tensor([1.0, 2.0, 6.0]))
    tensor(3.)

    `mask` leaves out the values where it is false. It has their shape, or that of their first axes.

    >>> samestep.mean(torch.tensor([1.0, 1.0, 100.0]), mask=torch.tensor([True, True, False]))
    tensor(1.)

    If each value is a sum, `counts` has the number of its terms. The result is `values.sum() / counts.sum()`,
    without the values whose count is 0. It is 0 if nothing counts.

    >>> samestep.mean(torch.tensor([2.0, 10.0]), torch.tensor([1, 3]))
    tensor(3.)
    """
    rows, values = current(), torch.as_tensor(values)
    if values.ndim == 0:
        raise ValueError(
            "mean() takes a value per row, not a scalar: compute the loss with reduction='none'."
        )
    if mask is not None:
        mask = torch.as_tensor(mask, device=values.device)
        if counts is not None or mask.shape != values.shape[: mask.ndim]:
            raise ValueError(
                f"mean() takes counts, or else a mask with the shape of the values' first axes. The values are "
                f"{list(values.shape)} and the mask is {list(mask.shape)}."
            )
        counts = _aligned(mask != 0, values).expand_as(values)
    if counts is not None:
        counts = torch.as_tensor(counts, device=values.device)
        if counts.shape == values.shape[: counts.ndim]:
            values = torch.where(_aligned(counts != 0, values), values, 0)
        if rows is not None:
            rows.scope.batch_wide = "samestep.mean with counts"
    if rows is not None and rows.padding:
        values, counts = values[:0], None if counts is None else counts[:0]
    dtype = torch.promote_types(values.dtype, torch.float32)
    total = values.sum(dtype=dtype)
    count = total.new_full((), values.numel()) if counts is None else counts.sum(dtype=dtype)
    if rows is not None and rows.split:
        total, count = concatenated(
            "samestep.mean", torch.stack([total, count])[None], rows.scope.devices
        ).sum(0)
    return total / torch.where(count == 0, 1, count)


def _aligned(mask: Tensor, values: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim))


@torch.compiler.disable
def gather(values: Tensor) -> Tensor:
    """All rows of the global batch, in order: an all-gather through which gradients flow.

    Use it for a loss that compares rows, such as a contrastive one. Here each row meets all 4:

    >>> features = torch.randn(4, 16)
    >>> (features @ samestep.gather(features).T).shape
    torch.Size([4, 4])
    """
    rows = current()
    if rows is None:
        return values
    rows.scope.batch_wide = "samestep.gather"
    if not rows.split:
        return values
    if len(values) > len(rows) or (len(values) < len(rows) and not rows.may_shrink):
        raise ValueError(f"gather() takes one entry per row: got {len(values)} for {len(rows)} rows.")
    return concatenated("samestep.gather", values[:0] if rows.padding else values, rows.scope.devices)


def noise_bits(values: Tensor) -> Tensor:
    """Uniform int32 numbers in the shape of `values`. Each row gets the same ones on any number of devices."""
    # Activation checkpointing rewinds the global generator before it runs a block again. So a call that draws
    # a ticket which has been drawn before is such a repeat, and must get the same noise.
    ticket, rows = int(torch.randint(2**62, (), device="cpu")), current()
    if rows is None:
        return random_bits(ticket, values.shape, values.device, {})
    scope = rows.scope
    if ticket not in scope.tickets:
        unscoped = Rows(rows.key, rows.start, rows.stop, rows.total)  # or the two would keep each other alive
        scope.tickets[ticket] = unscoped, f"noise {len(scope.tickets) + 1}"
    rows, call = scope.tickets[ticket]
    seed, shape, count = derive_seed(*rows.key, call), values.shape, len(rows)
    if isinstance(values, torch.nn.Parameter) or not shape:
        return random_bits(seed, shape, values.device, {})
    if len(shape) >= 3 and shape[1] == count != shape[0]:  # [time, batch, ...], the default of torch's layers
        return random_bits(seed, shape, values.device, {1: rows.start})
    if shape[0] % count == 0:  # a row may have been flattened into several
        by_row = torch.Size([count, shape[0] // count, *shape[1:]])
        return random_bits(seed, by_row, values.device, {0: rows.start}).reshape(shape)
    return random_bits(seed, shape, values.device, {})


def _uniform(values: Tensor) -> Tensor:
    """In float32, and strictly between 0 and 1."""
    return ((noise_bits(values) >> 9).float() + (2**22 + 0.5)) / 2**23


@torch.compiler.disable
def rand_like(values: Tensor) -> Tensor:
    """Uniform noise that is the same for each row on any number of devices. Use it for `torch.rand_like`.

    >>> keep = samestep.rand_like(torch.zeros(4, 10)) < 0.9
    >>> keep.shape
    torch.Size([4, 10])
    """
    return _uniform(values).clamp(max=1 - torch.finfo(values.dtype).eps / 2).to(values.dtype)


@torch.compiler.disable
def randn_like(values: Tensor) -> Tensor:
    """Normal noise that is the same for each row on any number of devices. Use it for `torch.randn_like`.

    >>> images = torch.zeros(4, 3, 8, 8)
    >>> (images + 0.1 * samestep.randn_like(images)).shape
    torch.Size([4, 3, 8, 8])
    """
    uniform = _uniform(values).to(torch.promote_types(values.dtype, torch.float32))
    return (2**0.5 * torch.erfinv(2 * uniform - 1)).to(values.dtype)
