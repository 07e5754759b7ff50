"""A task may make its layers on the meta device, and fill them in `initialize`. A resume does not call that."""

import torch
from torch import Tensor, nn

from samestep.errors import UserError
from samestep.resume.internals import unsaved_buffers


def give_memory(model: nn.Module) -> None:
    """To each of its tensors that has none, so that a checkpoint can fill it. Until then, it holds NaN."""
    made: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for path, layer in model.named_modules(prefix="model"):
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
