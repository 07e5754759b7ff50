"""What torch's layers and torchmetrics' objects keep to themselves."""

from torch import Tensor, nn
from torchmetrics import Metric

from samestep.strategy.parts import HAS_HOOKS

# Attributes that belong to one process: ModelCheckpoint's clock, and what torch and torchmetrics keep for speed.
NOT_STATE = {"_last_time_checked", "_flat_weight_refs", "_flat_weights", "_device", "_compiled_call_impl"}
NOT_STATE |= {"_initialize_hook", "_load_hook"}  # of a lazy layer
NOT_STATE |= {HAS_HOOKS}
_CAPTURING = "transformers.utils.output_capturing"  # the module of those hooks, which each process adds anew
OF_FSDP = "__composable_api"  # how the names of its attributes begin


def unsaved_buffers(module: nn.Module) -> tuple[dict[str, Tensor | None], list[str]]:
    """Its own dict of buffers, and the names of those that its `state_dict` leaves out."""
    return module._buffers, sorted(module._non_persistent_buffers_set & set(module._buffers.keys()))


def hooks_of(module: nn.Module) -> dict[str, type]:
    """Pruning and `weight_norm` work through these."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += module._backward_hooks.values()
    hooks = [hook for hook in hooks if getattr(hook, "__module__", "") != _CAPTURING]
    for parameter in module.parameters(recurse=False):
        hooks += (parameter._backward_hooks or {}).values()
    return {f"hook {number}": type(hook) for number, hook in enumerate(hooks)}


def reduction_of(metric: Metric, state: str) -> str:
    """How it joins the ranks' values of this state, such as "sum"."""
    return getattr(metric._reductions.get(state), "__name__", "").removeprefix("dim_zero_")


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module, "_orig_mod")
