"""The parts of a model that its step could change, each by a path that is the same on all ranks."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset
from torchmetrics import Metric

from samestep.strategy import internals
from samestep.system.digests import holds_state, is_machinery
from samestep.system.lightnings import is_a

Key = tuple[str, str]  # a holder's path, and a name in it

TORCHS_OWN = frozenset({*vars(nn.Module()), "_hparams", "_hparams_initial", "_trainer"})
# transformers adds hooks when a layer's outputs are first asked for. They serve all turns, and so does this note.
HAS_HOOKS = "_output_capturing_hooks_installed"
MOST_ENTRIES = 1000  # of a list or dict that is searched
SMALL = 2**16  # bytes
_DEEPEST = 3  # objects within objects


class Parts:
    """`holders` are dicts in which a step may assign: the attributes of each layer and of the objects in those,
    each layer's buffers and parameters, the hyperparameters, and the optimisers' groups. Without `parameters`,
    those are left out. With `own_buffers`, all buffers but a norm's count as attributes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer] | None = None,
        parameters: bool = True,
        own_buffers: bool = False,
    ) -> None:
        self.holders: dict[str, dict[str, Any]] = {}
        self.owners: dict[str, object] = {}  # of the holders that are attributes
        self.tensors: dict[str, Tensor] = {}
        self.attribute_of: dict[str, Key] = {}  # for the tensors that are one
        self.arrays: dict[Key, np.ndarray] = {}  # the small ones that are attributes
        self.containers: dict[str, Any] = {}  # the short lists and dicts
        self.metrics: list[Metric] = []
        self.steppers: list[
            Optimizer | LRScheduler
        ] = []  # the optimisers and schedulers that lie in attributes
        # What else it has looked at.
        self.layers: list[nn.Module] = []
        self.all_tensors: list[Tensor] = []
        self.too_long: list[Sized] = []
        self._parameters, self._own_buffers, self._seen = parameters, own_buffers, set[int]()
        self._add_layers("model", model, depth=0)
        if isinstance(hyperparameters := vars(model).get("_hparams"), dict):
            self.holders["model.hparams"] = hyperparameters
        for number, group in enumerate(group for each in optimizers or () for group in each.param_groups):
            self.holders[f"parameter group {number}"] = group

    def add_others(self, optimizers: list[Any], callbacks: list[object]) -> None:
        """The optimisers' states, and the attributes of all these."""
        for number, optimizer in enumerate(optimizers):
            states = getattr(optimizer, "state", {})
            self._seen.add(id(states))
            self.containers[f"optimizer {number}'s state"] = states
            for place, state in enumerate(states.values()):
                self._add(f"optimizer {number}'s state {place}", state, depth=0)
        for number, owner in enumerate([*optimizers, *callbacks]):
            self._add_attributes(f"other {number}", owner, depth=0)

    def is_table(self, path: str) -> bool:
        """Whether this tensor is a large attribute, which may lie in a mapped file and is not worth a copy."""
        return path in self.attribute_of and self.tensors[path].nbytes > SMALL

    def _add_layers(self, prefix: str, model: nn.Module, depth: int) -> None:
        found = {
            path: each for path, each in model.named_modules(prefix=prefix) if id(each) not in self._seen
        }
        self._seen.update(map(id, found.values()))
        self.layers += found.values()
        self.metrics += [each for each in found.values() if isinstance(each, Metric)]
        layers = {path: each for path, each in found.items() if not isinstance(each, Metric)}
        for path, layer in layers.items():
            self._add_weights(path, layer)
        for path, layer in layers.items():
            self._add_attributes(path, layer, depth)

    def _add_weights(self, path: str, layer: nn.Module) -> None:
        buffers = self.holders[f"{path}'s buffers"] = internals.buffers_of(layer)
        if self._own_buffers and not isinstance(layer, internals.NORM):
            self.owners[f"{path}'s buffers"] = buffers
            self.attribute_of |= {f"{path}.{name}": (f"{path}'s buffers", name) for name in buffers}
        parameters = internals.parameters_of(layer) if self._parameters else {}
        if parameters:
            self.holders[f"{path}'s parameters"] = parameters
        for name, tensor in (buffers | parameters).items():
            self._add_tensor(f"{path}.{name}", tensor)

    def _add_attributes(self, path: str, owner: object, depth: int) -> None:
        self.owners[path], self.holders[path] = owner, vars(owner)
        for name, value in vars(owner).items():
            if name in TORCHS_OWN or isinstance(value, int | float | str | None):
                continue
            if isinstance(value, Tensor) and id(value) not in self._seen and not value.requires_grad:
                self.attribute_of[f"{path}.{name}"] = path, name
            if type(value) is np.ndarray and value.nbytes <= SMALL:
                self.arrays[path, name] = value
            self._add(f"{path}.{name}", value, depth)

    def _add(self, path: str, value: object, depth: int) -> None:
        if isinstance(value, Tensor):
            return self._add_tensor(path, value)
        if id(value) in self._seen or depth == _DEEPEST:
            return
        if isinstance(value, list | tuple | dict):
            if len(value) <= MOST_ENTRIES:
                if not isinstance(value, tuple):
                    self._seen.add(id(value))
                    self.containers[path] = value
                entries = value.items() if isinstance(value, dict) else enumerate(value)
                for place, (key, entry) in enumerate(entries):
                    if not isinstance(entry, int | float | str | None):
                        name = f"tensor {place}" if isinstance(key, Tensor) else repr(key)
                        self._add(f"{path}[{name}]", entry, depth + 1)
            else:
                self.too_long.append(value)
        elif isinstance(value, nn.Module):
            self._add_layers(path, value, depth + 1)
        elif isinstance(value, Optimizer | LRScheduler):
            self.steppers.append(value)
        elif _is_a_helper(value):
            self._seen.add(id(value))
            self._add_attributes(path, value, depth + 1)

    def _add_tensor(self, path: str, tensor: Tensor | None) -> None:
        if tensor is None or id(tensor) in self._seen:
            return
        self._seen.add(id(tensor))
        self.all_tensors.append(tensor)
        is_wanted = self._parameters or not isinstance(tensor, nn.Parameter)
        if is_wanted and is_writable(tensor):
            self.tensors[path] = tensor


def values_of(dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, dicts))


def name_of(key: Key) -> str:
    """As the user would write it."""
    return key[0].removesuffix("'s buffers").removesuffix("'s parameters") + f".{key[1]}"


def _is_a_helper(value: object) -> bool:
    """Such as a meter, or an average of the weights. Of a library's objects, only those that have a state."""
    kind: type = type(value)
    if not hasattr(value, "__dict__") or isinstance(value, type | Dataset) or is_machinery(kind):
        return False
    if not (holds_state(kind) or hasattr(kind, "state_dict")):
        return False
    return not is_a(
        value, "Trainer", "LightningDataModule", "Callback", "loggers.Logger", "strategies.Strategy"
    )


def is_writable(tensor: Tensor) -> bool:
    """Sparse and expanded tensors are not, and so the model does not change them in place either."""
    if (
        nn.parameter.is_lazy(tensor)
        or tensor.layout != torch.strided
        or tensor.is_inference()
        or tensor.is_nested
    ):
        return False
    return tensor.is_contiguous() or all(
        stride or size <= 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
