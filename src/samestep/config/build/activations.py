"""`trainer.activation_checkpointing`: backward runs each block's forward pass again, so only its inputs are kept."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samestep.errors import UserError
from samestep.fsdp.blocks import blocks_of
from samestep.strategy.model_state import as_it_is
from samestep.system.devices.seeding import generator_states
from samestep.system.hooks import Wrapped
from samestep.task import Task


def recompute_activations(model: Task) -> None:
    if not (blocks := blocks_of(model, model.block_types)):
        raise UserError(
            f"trainer.activation_checkpointing finds no blocks in {type(model).__name__}. Name them in its block_types."
        )
    for block in blocks:
        vars(block)["forward"] = Wrapped(block, "forward", _Recomputed(block))
    for layer in model.modules():  # the second pass would add to a Hugging Face model's cache again
        if getattr(config := getattr(layer, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]


class _Recomputed:
    is_machinery = True

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if any(type(each).__module__ == "transformers.cache_utils" for each in (*args, *kwargs.values())):
            raise UserError(
                "trainer.activation_checkpointing does not go with a key-value cache. In loss(), call the model "
                "with use_cache=False."
            )
        options: dict[str, Any] = {} if torch.compiler.is_compiling() else {"context_fn": self._contexts}
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    def _contexts(self) -> tuple[Any, Any]:
        return nullcontext(), _AsBefore(self.block)


class _AsBefore:
    """The second pass starts from the state that the first had, and leaves no trace in it.

    A class, since a second backward pass enters it again.
    """

    is_machinery = True

    def __init__(self, block: nn.Module) -> None:
        self.block, self.restore_before = block, _kept(block)

    def __enter__(self) -> None:
        self.restore_now = _kept(self.block)
        self.restore_before()

    def __exit__(self, *_: Any) -> None:
        self.restore_now()


def _kept(block: nn.Module) -> Callable[[], Any]:
    """A function that puts the block's buffers, such as BatchNorm's, and the global generators back as they are."""
    restores = as_it_is(block), generator_states()
    return lambda: [restore() for restore in restores]
