"""A model's blocks: the layers that are gathered one at a time, and whose activations can be computed again."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from samestep.errors import UserError


def blocks_of(model: nn.Module, types: tuple[type, ...]) -> list[nn.Module]:
    """Those of these `types`, else those that Hugging Face names, else the members of lists of like layers."""
    if types:
        blocks = list(_outermost(model, lambda layer, _: isinstance(layer, types)))
        if not blocks:
            names = ", ".join(getattr(each, "__name__", repr(each)) for each in types)
            raise UserError(
                f"{type(model).__name__}.block_types names {names}, and the model has no such layer."
            )
    else:
        named = {
            name for layer in model.modules() for name in getattr(layer, "_no_split_modules", None) or ()
        }
        blocks = list(
            _outermost(model, lambda layer, _: type(layer).__name__ in named and _is_compound(layer))
        )
        blocks = blocks or list(_outermost(model, _is_repeated))
    return list(dict.fromkeys(blocks))


def with_own_weights(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """A block that shares a weight with another layer must be gathered with the rest of the model."""
    holders = Counter(each for layer in model.modules() for each in layer.parameters(recurse=False))

    def owns_them(block: nn.Module) -> bool:
        own = Counter(each for layer in block.modules() for each in layer.parameters(recurse=False))
        return bool(own) and all(holders[each] == count for each, count in own.items())

    return list(filter(owns_them, blocks))


def _outermost(parent: nn.Module, is_block: Callable[[nn.Module, nn.Module], bool]) -> Iterator[nn.Module]:
    for layer in parent.children():
        yield from [layer] if is_block(layer, parent) else _outermost(layer, is_block)


def _is_compound(layer: nn.Module) -> bool:
    is_called = type(layer).forward is not nn.Module.forward
    return is_called and any(next(child.parameters(), None) is not None for child in layer.children())


def _is_repeated(layer: nn.Module, parent: nn.Module) -> bool:
    alike = sum(type(other) is type(layer) for other in parent.children())
    return isinstance(parent, nn.ModuleList | nn.Sequential) and alike > 1 and _is_compound(layer)
