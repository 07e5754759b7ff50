"""Checksums of what a step takes and leaves, by which a resume and a verification compare two trainings."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from samestep.data.loader import Loader
from samestep.resume import internals
from samestep.system import dtensors
from samestep.system.digests import digest

_CHUNK = 2**22  # numbers, so that no large tensor is copied whole
_INTEGERS = {1: torch.int8, 2: torch.int16}


def of_value(value: object) -> int:
    return digest(dtensors.whole(value), whole=True, other=lambda each: getattr(each, "__dict__", None))


def batches_of(loader: Loader) -> dict[int, object]:
    """The current step's, by virtual device. Those of this rank that have rows."""
    turns = zip(loader.step.turns, loader.batches, strict=True)
    return {
        step.device: batch for step, batch in turns if step.device in step.rows_by_device and not step.emptied
    }


def of_weights(trainer: Trainer, only_shards: bool = False) -> dict[str, int]:
    """Of each parameter and saved buffer. Those of the ranks' shards of a tensor add up, modulo 2**32."""
    model = trainer.lightning_module
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for path, layer in model.named_modules():
        buffers, unsaved = internals.unsaved_buffers(layer)
        saved = {name: each for name, each in buffers.items() if each is not None and name not in unsaved}
        tensors |= {f"{path}.{name}".lstrip("."): each for name, each in saved.items()}
    known = set(tensors.values())
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    others = [parameter for group in groups for parameter in group["params"] if parameter not in known]
    tensors |= {f"the optimiser's tensor {number}": each for number, each in enumerate(others)}
    sums = {
        name.replace("_orig_mod.", ""): _sum_of(dtensors.local(each))
        for name, each in tensors.items()
        if dtensors.is_sharded(each) or (_is_dense(each) and not only_shards)
    }
    return {name: int(each) % 2**32 for name, each in sums.items()}  # `int` waits for the device


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _sum_of(tensor: Tensor) -> Tensor:
    """Of its bits, read as integers, on its own device. They are squared, or two changes could cancel out."""
    bits = tensor.detach().contiguous().view(-1).view(_INTEGERS.get(tensor.element_size(), torch.int32))
    chunks = (chunk.int() for chunk in bits.split(_CHUNK))
    sums = [torch.addcmul(chunk, chunk, chunk).sum(dtype=torch.int32) for chunk in chunks]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()
