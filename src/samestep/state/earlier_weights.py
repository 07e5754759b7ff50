"""The weights with which loaders were made, for loaders that depend on them, as pseudo-labels do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from samestep.resume import structure
from samestep.resume.values import copied

_ABOUT_A_TENSOR = {"device", "dtype", "shape", "requires_grad", "is_cuda", "size", "numel"}


class WeightsIfRead(TorchFunctionMode):
    """Within the block, the first use of one of the model's parameters or buffers copies them all to `weights`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.weights = model, dict[str, Any]()
        self._watched = set(map(id, [*model.parameters(), *model.buffers()]))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.weights and self._holds_weights([*args, *kwargs.values()]):
            # A property arrives as its `__get__`.
            name = getattr(getattr(func, "__self__", None), "__name__", getattr(func, "__name__", ""))
            if name not in _ABOUT_A_TENSOR:
                self.weights = _copy_of(self.model)
        return func(*args, **kwargs)

    def _holds_weights(self, values: list[Any]) -> bool:
        listed = [each for value in values if isinstance(value, list | tuple) for each in value[:16]]
        return not self._watched.isdisjoint(map(id, values + listed))


@contextmanager
def loaded(model: nn.Module, weights: dict[str, Any]) -> Iterator[None]:
    """Within the block, the model has these weights. Without any, it keeps its own."""
    own = _copy_of(model) if weights else {}
    structure.load_what_fits(model, weights)
    yield
    structure.load_what_fits(model, own)


def _copy_of(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    return {name: copied(state[name]) for name in structure.made(state)}
