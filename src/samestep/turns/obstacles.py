"""Code that cannot take turns: what shows in the model, and what shows only while its step runs."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import Strategy
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torchmetrics import Metric

from samestep import dtensors
from samestep.errors import UserError
from samestep.hooks import replaced
from samestep.turns.model_state import teacher_of

_COLLECTIVES = ["all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all"]
_COLLECTIVES += ["all_to_all_single", "broadcast", "gather", "reduce", "reduce_scatter_tensor"]
# Their collectives are ours, or serve `self.log`, or are part of one that has been noted.
_HARMLESS = (
    "samestep.elastic.",
    "samestep.sharding.",
    "torch.distributed.fsdp.",
    "torchmetrics.",
    "lightning_fabric.",
    "lightning.fabric.",
    "torch.distributed.distributed_c10d",
)


def refusal(setting: str, obstacle: str) -> UserError:
    return UserError(
        f"{setting} needs a model that can take turns, and this one cannot, because {obstacle}. "
        f"Change that, or leave {setting.partition('=')[0]} out."
    )


def fetches_its_own(model: LightningModule) -> bool:
    steps = (model.training_step, model.validation_step, model.test_step)
    return any(is_param_in_hook_signature(step, "dataloader_iter", explicit=True) for step in steps)


def obstacle_in(model: LightningModule, sync_batchnorm: bool) -> str:
    """What shows before training that this model cannot take turns, or nothing."""
    layers = dict(model.named_modules())
    if not model.automatic_optimization:
        return "it steps its optimisers itself (automatic_optimization=False)"
    if fetches_its_own(model):
        return "its step fetches its own batches (dataloader_iter)"
    for method in ("training_step", "validation_step", "test_step", "loss", "evaluate"):
        code = getattr(getattr(model, method, None), "__code__", None)
        if code and (names := sorted({"all_gather", "all_reduce"} & set(code.co_names))):
            return f"its {method} calls {names[0]}, where it could call samestep.gather or samestep.mean"
    if sync_batchnorm or any(isinstance(layer, nn.SyncBatchNorm) for layer in layers.values()):
        return "synchronised BatchNorm (sync_batchnorm) needs all devices at once"
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            return f"{name} is lazy, and would be made from one device's random numbers"
    return ""


@contextmanager
def noting_collectives(strategy: Strategy, note: Callable[[str], None]) -> Iterator[None]:
    """Call `note(obstacle)` before any collective of the model's own. It would meet other ranks' turns by chance."""
    # Under FSDP, Hugging Face's `generate` keeps the ranks in step, and all take each turn together.
    harmless = (*_HARMLESS, "transformers.generation.") if hasattr(strategy, "sharded") else _HARMLESS

    def noted(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def call(*args: Any, **kwargs: Any) -> Any:
            if not _caller().startswith(harmless):
                note(f"its step calls {name}, where it could call samestep.gather or samestep.mean")
            return collective(*args, **kwargs)

        return call

    with ExitStack() as stack:
        stack.enter_context(replaced(strategy, "all_gather", noted("self.all_gather", strategy.all_gather)))
        for name in _COLLECTIVES if dist.is_initialized() else ():
            stack.enter_context(replaced(dist, name, noted(f"torch.distributed.{name}", getattr(dist, name))))
        yield


@contextmanager
def noting_changed_parameters(model: nn.Module, note: Callable[[str], None]) -> Iterator[None]:
    """Call `note(name)` for each parameter that the block changes, unless it is put back between turns."""
    restored = set() if any(map(dtensors.is_sharded, model.parameters())) else set(teacher_of(model))
    watched = {name: each for name, each in model.named_parameters() if each not in restored}
    before = _sums(watched.values())  # a tensor's version would miss a change through `.data`
    yield
    for name, old, new in zip(watched, before, _sums(watched.values()), strict=True):
        if old != new:
            note(name)


def _sums(tensors: Iterable[Tensor]) -> list[float]:
    return [dtensors.local(each).detach().sum().nan_to_num().item() for each in tensors]


@contextmanager
def noting_kept_rows(model: nn.Module, rows: set[int], note: Callable[[str], None]) -> Iterator[None]:
    """Call `note(name)` for each attribute to which the block assigns a tensor with one of these many rows."""
    layers = {name: layer for name, layer in model.named_modules() if not isinstance(layer, Metric)}
    before = {name: dict(vars(layer)) for name, layer in layers.items()}
    yield
    for prefix, layer in layers.items():
        for name, value in vars(layer).items():
            tensor = value[0] if isinstance(value, tuple) and value else value  # an LSTM's state is a pair
            if (
                value is not before[prefix].get(name)
                and torch.is_tensor(tensor)
                and rows & set(tensor.shape[:2])
            ):
                note(f"{prefix or 'self'}.{name}")


@contextmanager
def noting_changed_buffers(model: nn.Module, note: Callable[[str], None]) -> Iterator[None]:
    """Call `note(name)` for each buffer whose values the block changes."""
    before = {name: each.clone() for name, each in model.named_buffers() if each.layout == torch.strided}
    yield
    for name, now in model.named_buffers():
        if name in before and not torch.equal(before[name].nan_to_num(), now.nan_to_num()):
            note(name)


def _caller() -> str:
    """The module whose code has called a collective."""
    frame: Any = inspect.currentframe()
    while (name := frame.f_globals.get("__name__", "")).startswith((__name__, "torch._dynamo")):
        frame = frame.f_back
    return name
