"""A task may make its layers on the meta device, and fill them in `initialize`. A resume does not call that."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from samestep.errors import UserError
from samestep.resume.internals import unsaved_buffers
from samestep.system import dtensors

_TO_FILL: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()  # each model's names that were on meta


def give_memory(model: nn.Module) -> None:
    """To each of its tensors that has none, so that a checkpoint can fill it. Until then, it holds NaN."""
    if torch.get_default_device().type == "meta":  # the caller wants only the shapes
        return
    made: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    _TO_FILL[model] = {name for name, tensor in _tensors_of(model).items() if tensor.is_meta}
    for path, layer in model.named_modules(prefix="model"):
        _refuse_attributes(path, layer)
        buffers, unsaved = unsaved_buffers(layer)
        for name, tensor in [
            *layer.named_parameters(recurse=False, remove_duplicate=False),
            *buffers.items(),
        ]:
            if tensor is None or not tensor.is_meta:
                continue
            if name in unsaved:
                raise UserError(
                    f"{path}.{name} is on the meta device, and no checkpoint holds it. Make that buffer persistent, "
                    "or build its layer on the CPU. Under trainer.fsdp, that needs no memory for the weights."
                )
            if tensor not in made:
                values = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
                is_parameter = isinstance(tensor, nn.Parameter)
                made[tensor] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
            setattr(layer, name, made[tensor])


def require_filled(model: nn.Module) -> None:
    """Before a new run's first step."""
    names = _TO_FILL.get(model, set())
    for name, tensor in _tensors_of(model).items():
        if name in names and (tensor.is_meta or dtensors.local(tensor).isnan().any()):
            raise UserError(
                f"model.{name} was made on the meta device, and nothing has filled it. Fill it in initialize(), or "
                "in the file of init_from. It has memory by then, so initialize() must not go by is_meta."
            )


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    """Around `initialize`. A resume has only the constructor's ties, so the run must train with just those."""
    before = {
        name: (id(each), _memory_of(each)) for name, each in model.named_parameters(remove_duplicate=False)
    }
    yield
    now = {name: each for name, each in model.named_parameters(remove_duplicate=False) if name in before}
    first_before: dict[object, str] = {}
    first_now: dict[object, str] = {}
    objects: dict[int, nn.Parameter] = {}
    for name, parameter in now.items():
        identity, memory = before[name]
        was_tied_to = first_before.setdefault(memory, name)
        is_tied_to = first_now.setdefault(_memory_of(parameter), name)
        if is_tied_to not in (was_tied_to, name):
            raise UserError(
                f"initialize() ties model.{name} to model.{is_tied_to}, and a resume does not call it. Tie them in "
                "the constructor too."
            )
        if is_tied_to != was_tied_to:
            raise UserError(
                f"initialize() unties model.{name} from model.{was_tied_to}, and a resume does not call it. Tie "
                "them again at its end, or leave them untied in the constructor."
            )
        # load_state_dict(assign=True) makes two parameters of one, on the same memory.
        if (tied := objects.setdefault(identity, parameter)) is not parameter:
            path, _, own = name.rpartition(".")
            setattr(model.get_submodule(path), own, tied)


def _memory_of(parameter: Tensor) -> object:
    is_dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return (parameter.data_ptr(), parameter.shape) if is_dense and parameter.data_ptr() else id(parameter)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def _refuse_attributes(path: str, layer: nn.Module) -> None:
    for name, value in vars(layer).items():
        entries = value if isinstance(value, list | tuple) else [value]
        if any(type(each) is Tensor and each.is_meta for each in entries):
            raise UserError(
                f"{path}.{name} is on the meta device, and no checkpoint holds it. Register it as a buffer, or make "
                'it with device="cpu".'
            )
