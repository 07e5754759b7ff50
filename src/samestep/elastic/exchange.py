"""`samestep.mean` and `gather` among virtual devices that take turns.

Each call needs a part from every virtual device, and some have not had their turn. So a step goes over them in
passes, until what a pass assumed is what it found:

- The first pass records the parts, and answers each call with a guess. Its graphs are dropped.
- The second has the whole values, and runs backward. The gradient of a part is a sum over all devices' losses. It
  assumes that they agree on it, as they do if each computes the same global loss. Then two passes are all.
- If they disagree, or one call has fed another, a further pass runs with the values that are now known.

One pass is enough in two cases. If no rank has a second turn, the ranks exchange *live*, during forward and
backward. And if the loss is one `mean`, backward goes through its sum, and the count divides the gradients last.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from samestep.elastic import messages
from samestep.elastic.virtual import VirtualDevices
from samestep.errors import UserError

Parts = dict[int, Tensor]  # by virtual device


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Added in the order given. Where all values are equal, it is that value to the last bit."""
    first, mean = values[0], values[0] * (weights[0] / sum(weights))
    equal = torch.ones_like(first, dtype=torch.bool)
    for value, weight in zip(values[1:], weights[1:], strict=True):
        mean, equal = mean + value * (weight / sum(weights)), equal & (value == first)
    return torch.where(equal, first, mean)


class FirstMean(Tensor):
    """What a turn's first `mean` returns. It notes any use, since a loss that is this alone needs no second pass."""

    value: Tensor
    exchange: "Exchange"

    @classmethod
    def of(cls, value: Tensor, exchange: "Exchange") -> "FirstMean":
        mean: Any = value.as_subclass(cls)
        mean.value, mean.exchange = value, exchange
        exchange.means.append(weakref.ref(mean))
        return mean

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.detach:  # as for logging, which can wait for the true value
            return cls.of(args[0].value.detach(), args[0].exchange)

        def used(mean: FirstMean) -> Tensor:
            mean.exchange.only_mean = None
            return mean.value

        args, kwargs = apply_to_collection((args, kwargs or {}), cls, used)
        return func(*args, **kwargs)


class Exchange:
    """The calls of one step. `shares` has each virtual device's share of the rows, if it has any."""

    def __init__(self, devices: VirtualDevices, shares: dict[int, float], device: torch.device) -> None:
        self.devices, self.shares, self.device = devices, shares, device
        self.live = devices.count <= devices.ranks.world_size
        self.parts: list[Parts] = []  # by call, as far as they are known
        self.gradients: list[Parts] = []  # of this rank's parts, likewise
        self.means: list[weakref.ref[FirstMean]] = []
        self.begin_pass(shortcut=False)

    def begin_pass(self, shortcut: bool) -> None:
        """`shortcut` allows the one for a loss that is one `mean`."""
        self.shortcut = shortcut and (self.live or not self.parts)
        self._given: dict[int, list[Tensor]] = {}  # by virtual device and call
        self._asked: dict[int, Parts] = defaultdict(dict)  # by call, each device's gradient of the whole
        self._assumed: dict[int, Parts] = defaultdict(dict)  # by call, the gradient that each part was given
        if self.live:
            self.parts = []

    def begin_turn(self, index: int) -> None:
        """A virtual device without rows runs on a placeholder, and gives nothing."""
        self.index, self.calls, self.guessed = index, 0, False
        self.awaited = 0  # live calls whose gradient is still to be exchanged
        # The turn's first mean and its sum, until anything else is done.
        self.only_mean: tuple[Tensor, Tensor] | None = None
        if index in self.shares:
            self._given[index] = []

    def sum_behind(self, loss: object) -> Tensor | None:
        """If this loss is one `mean` that nothing else has used, its sum over this turn's rows."""
        if self.only_mean and loss is self.only_mean[0]:
            return self.only_mean[1]
        return None

    def end_turn(self) -> None:
        """Let go of the turn's graph, which holds its activations if no backward pass has freed them."""
        self.only_mean = None

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        first = self.calls == 0
        whole_total, whole_count = self.concatenate(torch.stack([total, count])[None], 1).sum(dim=0)
        mean = whole_total / torch.where(whole_count == 0, 1, whole_count)
        if first and self.shortcut and total.requires_grad and not count.requires_grad:
            mean = FirstMean.of(mean, self)
            self.only_mean = mean, total
        return mean

    def concatenate(self, part: Tensor, length: int) -> Tensor:
        """Every virtual device's part, joined on the first axis. A guess repeats this part to `length` rows."""
        call, self.calls, self.only_mean = self.calls, self.calls + 1, None
        if self.index in self.shares:
            self._given[self.index].append(part.detach().clone())
        if self.live:
            own = {index: given[call] for index, given in self._given.items()}
            self.awaited += part.requires_grad
            self.parts.append(messages.all_gather(self.devices.ranks, own, self.device, f"call {call + 1}"))
        if call < len(self.parts):
            return _Concatenate.apply(part, self, call)
        self.guessed = True
        if len(part) == 0:
            return part.new_zeros(length, *part.shape[1:])
        return part[torch.arange(length, device=part.device) % len(part)]

    def gradient_of_part(self, call: int, of_whole: Tensor) -> Tensor | None:
        if self.index in self.shares:
            asked = self._asked[call]
            asked[self.index] = of_whole + asked[self.index] if self.index in asked else of_whole.clone()
        if self.live:
            known = self._summed_gradients([call])[0]
            self._asked.clear()
            self.awaited -= 1
            return known.get(self.index)
        if self.index not in self.shares:
            return None
        if self.index in self._assumed[call]:
            raise UserError(
                "The step runs backward through samestep.mean or gather twice, which virtual devices cannot do "
                "in turns. Call them after any torch.autograd.grad, or use a device for each virtual one."
            )
        known = self.gradients[call] if call < len(self.gradients) else {}
        guess = self._pieces(call, of_whole)[self.index] / self.shares[self.index]
        self._assumed[call][self.index] = known.get(self.index, guess)
        return self._assumed[call][self.index].clone()

    def end_pass(self, tolerance: float) -> bool:
        """Exchange what the pass has found. Returns whether that is what it assumed."""
        ranks = self.devices.ranks
        given = messages.all_gather(ranks, self._given, self.device, "the step's end")
        if len({len(calls) for calls in given.values()}) > 1:
            raise UserError(
                "Some virtual devices called samestep.mean or samestep.gather more often than others. Call "
                "them equally often and in the same order, whatever the rows hold."
            )
        parts = [dict(zip(given, each, strict=True)) for each in zip(*given.values(), strict=True)]
        assumed_parts, self.parts = self.parts, parts
        if len(parts) != len(assumed_parts):
            return False
        self.gradients = self._summed_gradients(range(len(parts)))
        pairs = [*zip(parts, assumed_parts, strict=True)]
        pairs += [(self.gradients[call], assumed) for call, assumed in self._assumed.items()]
        same = _are_close(
            [(found[index], assumed[index]) for found, assumed in pairs for index in assumed], tolerance
        )
        return all(ranks.all_gather(same))

    def end_shortcut(self) -> Tensor:
        """Give each `FirstMean` its true value, and return the count by which the gradients are to be divided."""
        if not self.live:
            self.end_pass(0)
        total, count = torch.cat(list(self.parts[0].values())).sum(dim=0)
        count = torch.where(count == 0, 1, count)
        for reference in self.means:
            if (mean := reference()) is not None:
                mean.value = total / count
        return count

    def _pieces(self, call: int, whole: Tensor) -> Parts:
        parts = self.parts[call]
        return dict(zip(parts, whole.split([len(part) for part in parts.values()]), strict=True))

    def _summed_gradients(self, calls: Sequence[int]) -> list[Parts]:
        """For each call, the gradients of this rank's parts, from the losses of all virtual devices."""
        ranks, sums = self.devices.ranks, list[Parts]()
        pieces = {
            (call, asker, owner): piece
            for call in calls
            for asker, of_whole in self._asked[call].items()
            for owner, piece in self._pieces(call, of_whole).items()
        }
        by_rank = [
            {key: piece for key, piece in pieces.items() if key[2] in owners}
            for owners in map(self.devices.of_rank, range(ranks.world_size))
        ]
        everyones = messages.all_to_all(ranks, by_rank, self.device, f"the gradient of call {calls[-1] + 1}")
        received = {key: piece for theirs in everyones for key, piece in theirs.items()}
        for call in calls:
            sums.append({})
            for owner in self._given:
                asked = [received.get((call, asker, owner)) for asker in self.shares]
                if (example := next((each for each in asked if each is not None), None)) is not None:
                    values = [torch.zeros_like(example) if each is None else each for each in asked]
                    # Divided by the owner's share, since its gradients will be multiplied by that.
                    sums[-1][owner] = weighted_mean(values, list(self.shares.values())) / self.shares[owner]
        return sums


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, exchange: Exchange, call: int) -> Tensor:
        ctx.exchange, ctx.call = exchange, call
        parts = list(exchange.parts[call].values())
        if len(shapes := {tuple(each.shape[1:]) for each in parts}) > 1:
            raise UserError(
                f"samestep.gather got rows of the shapes {' and '.join(map(str, sorted(shapes)))} from "
                "different virtual devices. Pad them to one fixed size, or pool them first."
            )
        return torch.cat(parts).to(part.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_whole: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.exchange.gradient_of_part(ctx.call, of_whole), None, None


def _are_close(pairs: list[tuple[Tensor, Tensor]], tolerance: float) -> bool:
    """Each to within `tolerance` times its largest value. This waits for the device once."""
    if any(found.shape != assumed.shape for found, assumed in pairs):
        return False
    answers = []
    for found, assumed in pairs:
        is_close = found == assumed
        if found.is_floating_point() and found.numel():
            is_close |= found.isnan() & assumed.isnan()
            if tolerance:
                is_close |= (found - assumed).abs() <= tolerance * found.nan_to_num(0, 0, 0).abs().max()
        answers.append(is_close.all())
    return not answers or bool(torch.stack([each.to(answers[0].device) for each in answers]).all())
