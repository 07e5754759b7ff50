"""Watches one pass of a model, to name what makes its result depend on how the batch is cut.

It sees each torch function that the model calls, so it needs to know no layer's class.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from samestep.system.devices.seeding import torch_states

RANDOM, STATISTICS = "draws random numbers", "uses batch statistics"
COMPARES, COUNTS = (
    "compares a device's rows with each other",
    "averages over a count that differs between devices",
)

_OURS = ("samestep.system.devices.", "samestep.strategy.")
_REDUCTIONS = {"mean", "sum", "std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin", "median"}
_REDUCTIONS |= {"nanmean", "nansum", "logsumexp", "quantile", "count_nonzero"}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__rtruediv__", "__rdiv__"}
_REPEATS = {"expand", "repeat", "tile", "broadcast_to", "new_zeros", "new_ones", "new_full", "new_empty"}
_MIXING = {"flip", "roll", "cumsum", "sort", "argsort", "softmax", "log_softmax"}


class Watch(TorchFunctionMode):
    """Within `with watch:`, it fills `findings` with sentences such as "net.bn1 uses batch statistics"."""

    def __init__(self, model: nn.Module, rows: set[int]) -> None:
        super().__init__()
        self.rows = rows  # how many each source has given to this device
        self.findings: dict[str, str] = {}  # the first of each kind
        self._names = {id(module): name or type(module).__name__ for name, module in model.named_modules()}
        self._shared = WeakIdKeyDictionary()  # tensors that owe nothing to this device's rows
        self._statistics = WeakIdKeyDictionary()  # tensors that sum them up
        attributes = [value for module in model.modules() for value in vars(module).values()]
        for tensor in _tensors([*model.parameters(), *model.buffers(), *filter(torch.is_tensor, attributes)]):
            self.share(tensor)

    def share(self, *tensors: Tensor) -> None:
        """Note that these are the same on all devices."""
        for tensor in tensors:
            self._shared[tensor] = True
            self._statistics.pop(tensor, None)

    def note(self, what: str) -> None:
        """Name the innermost of the model's modules that is running."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        self.findings.setdefault(
            what, f"{self._names[id(frame.f_locals['self'])] if frame else 'the step'} {what}"
        )

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        before = torch_states()
        result = func(*args, **kwargs)
        # The watch only gives advice, so an odd tensor, as within `vmap`, must not end the run.
        with suppress(Exception):
            self._follow(func, args, kwargs, result, drew=not all(map(torch.equal, before, torch_states())))
        return result

    def _follow(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any, drew: bool) -> None:
        name = getattr(func, "__name__", "")
        outputs = list(_tensors(args[0] if name == "__setitem__" else result))
        if not outputs or _called_by_samestep():
            return self.share(*outputs)
        if drew or kwargs.get("generator") is not None:
            self.note(RANDOM)
        inputs = list(_tensors([args, kwargs]))
        for each in inputs:
            if isinstance(each, nn.Parameter):  # FSDP makes others while a block runs
                self.share(each)
        own = [each for each in inputs if each not in self._shared and each not in self._statistics]
        by_row = [each for each in own if self._has_rows(each)]
        statistics = [each for each in inputs if each in self._statistics]
        if by_row and (statistics or _uses_batch_statistics(func, name, args, kwargs)):
            self.note(STATISTICS)
        elif (name in _DIVISIONS and len(statistics) == 2) or _counts_its_labels(func, args, kwargs):
            self.note(COUNTS)
        elif by_row and self._compares_rows(name, args, kwargs, by_row):
            self.note(COMPARES)

        sums_up = bool(by_row) and name in _REDUCTIONS and len(inputs) == 1 and _over_rows(args, kwargs)
        grows = name in _REPEATS or (not inputs and name != "arange")
        for output in outputs:
            self._shared.pop(output, None)
            if sums_up or (statistics and not own):
                self._statistics[output] = True
            elif not own and not (grows and output.ndim and len(output) in self.rows):
                self.share(output)

    def _has_rows(self, tensor: Tensor) -> bool:
        return tensor.ndim > 0 and not tensor.is_nested and any(len(tensor) % rows == 0 for rows in self.rows)

    def _compares_rows(self, name: str, args: Any, kwargs: Any, by_row: list[Tensor]) -> bool:
        if name in ("matmul", "mm", "__matmul__") and len(args) == 2:
            left, right = args
            both_own = left is by_row[0] and right not in self._shared and left.ndim == right.ndim == 2
            return both_own and len(left) == right.shape[1] and len(left) in self.rows
        dim = kwargs.get("dim", kwargs.get("dims", args[-1] if len(args) > 1 else None))
        return (
            name in _MIXING
            and len(by_row[0]) in self.rows
            and not torch.is_tensor(dim)
            and dim in (0, [0], (0,))
        )


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _tensors(entry)


def _called_by_samestep() -> bool:
    """Our own `mean`, `gather` and noise are the same on any devices."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__") in (
        __name__,
        "torch.overrides",
        "torch._tensor",
        "torch.autograd.function",
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_OURS)


def _over_rows(args: Any, kwargs: Any) -> bool:
    """Whether a reduction's axes include the first."""
    dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    axes = dim if isinstance(dim, list | tuple) else [dim]
    return any(type(axis) is not int or axis % args[0].ndim == 0 for axis in axes) if args else False


def _uses_batch_statistics(func: Callable[..., object], name: str, args: Any, kwargs: Any) -> bool:
    if name == "batch_norm":
        return bool(kwargs.get("training", len(args) > 5 and args[5]))
    return func is F.instance_norm and kwargs.get("running_mean") is not None and kwargs["use_input_stats"]


def _counts_its_labels(func: Callable[..., object], args: Any, kwargs: Any) -> bool:
    """A mean over the labels that are not ignored, or over their weights."""
    if func not in (F.cross_entropy, F.nll_loss) or kwargs.get("reduction") != "mean":
        return False
    return kwargs.get("weight") is not None or bool((args[1] == kwargs["ignore_index"]).any())
