"""What a step logs and returns: each virtual device's values are kept, and then combined in a fixed order."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from samestep.strategy import internals
from samestep.system.hooks import replaced
from samestep.system.lightnings import is_a

# The arguments of `log`, with the numbers of the layer that called it and of any metric.
Call = dict[str, Any]

_SIGNATURE = inspect.signature(LightningModule.log)


class Logs:
    """`layers` are the model's modules, in an order that is the same on all ranks."""

    def __init__(self, layers: list[nn.Module], device: torch.device) -> None:
        self.layers, self.device = layers, device
        self.calls: list[Call] = []  # since this list was last replaced
        self.captures = True

    @contextmanager
    def captured(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number, layer in enumerate(self.layers):
                if is_a(layer, "LightningModule"):
                    stack.enter_context(replaced(layer, "log", partial(self._capture, number, layer.log)))
            yield

    @torch.compiler.disable
    def _capture(self, layer: int, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self.captures:
            return log(*args, **kwargs)
        call = _SIGNATURE.bind(None, *args, **kwargs).arguments | {"self": layer, "sync_dist": False}
        call.pop("sync_dist_group", None)
        value = call["value"]
        if isinstance(value, Metric) and id(value) in (numbers := [*map(id, self.layers)]):
            call |= {"metric": numbers.index(id(value)), "value": internals.step_value(value)}
        elif isinstance(value, Tensor):
            call["value"] = value.detach()
        elif isinstance(value, int | float) or hasattr(value, "__float__"):
            call["value"] = torch.tensor(float(value))
        else:
            return log(*args, **kwargs)  # for Lightning to explain what is wrong with it
        if type(call["value"]) is Tensor:
            call["value"] = call["value"].to(self.device, copy=True, non_blocking=True)
        self.calls.append(call)

    def log(self, calls: dict[int, list[Call]], rows: dict[int, int]) -> None:
        """Log once what the virtual devices have. Every rank does so, with the same values."""
        alike: dict[tuple[str, int], list[tuple[Call, float]]] = defaultdict(list)
        for device, own in calls.items():
            seen: Counter[str] = Counter()
            for call in own:
                if device == 0 or not call.get("rank_zero_only"):
                    seen[call["name"]] += 1
                    alike[call["name"], seen[call["name"]]].append(
                        (call, call.get("batch_size") or rows[device])
                    )
        for entries in alike.values():
            call, weights = dict(entries[0][0]), [weight for _, weight in entries]
            values = [each["value"] for each, _ in entries]
            if "metric" in call:
                call["value"] = self.layers[call.pop("metric")]
                if all(map(torch.is_tensor, values)):
                    internals.set_step_value(call["value"], weighted_mean(values, weights))
            else:
                call["value"] = _reduced(values, weights, call.get("reduce_fx", "mean"))
            layer: Any = self.layers[call.pop("self")]
            layer.log(**call | {"batch_size": sum(weights)})


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Added in the order given. Where all values are equal, it is that value to the last bit."""
    first, mean = values[0], values[0] * (weights[0] / sum(weights))
    equal = torch.ones_like(first, dtype=torch.bool)
    for value, weight in zip(values[1:], weights[1:], strict=True):
        mean, equal = mean + value * (weight / sum(weights)), equal & (value == first)
    return torch.where(equal, first, mean)


def _reduced(values: list[Tensor], weights: list[float], how: str | Callable[..., Tensor]) -> Tensor:
    name = (how if isinstance(how, str) else getattr(how, "__name__", "")).lower()
    if name in ("sum", "max", "min"):
        return getattr(torch, name)(torch.stack([value.squeeze() for value in values]))
    return weighted_mean(
        [each.to(torch.promote_types(each.dtype, torch.float32)) for each in values], weights
    )


def terms_of(output: object) -> dict[str, Tensor]:
    """The loss that a training step has returned, and a `Task`'s other terms."""
    if isinstance(output, Mapping):
        return {**output.get("terms", {}), **({"loss": output["loss"]} if "loss" in output else {})}
    return {"loss": output} if isinstance(output, Tensor) else {}


def mean_terms(terms: dict[int, dict[str, Tensor]], rows: dict[int, int]) -> dict[str, Tensor]:
    """Each term's mean over the virtual devices that have it, weighted by their rows."""
    means = {}
    for name in dict.fromkeys(name for own in terms.values() for name in own):
        having = [index for index in terms if name in terms[index]]
        values = [terms[index][name] for index in having]
        precise = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in values]
        means[name] = weighted_mean(precise, [rows[index] for index in having])
    return means


def with_terms(output: object, terms: dict[str, Tensor]) -> object:
    if not isinstance(output, Mapping):
        return terms.get("loss", output)
    changed = {"loss": terms["loss"]} if "loss" in terms else {}
    return {**output, **changed, **({"terms": terms} if "terms" in output else {})}
