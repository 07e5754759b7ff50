"""Lets a rank build a model that its memory could not hold, with the constructor as it is.

Each large parameter lies in a nameless temporary file, and leaves the rank's memory after each use. The meta device
would need no disk, but it would skip the constructor's own initialisation, and draw other random numbers.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from samestep.errors import UserError

SMALLEST = 2**20  # bytes


@contextmanager
def parameters_on_disk() -> Iterator[None]:
    """For those that a layer gains within the block. Use it again wherever they are filled."""

    def move(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter and _may_move(parameter):
            parameter.data = _on_disk(parameter.detach())

    with register_module_parameter_registration_hook(move), _Releasing():
        yield


def _may_move(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
    return is_dense and tensor.nbytes >= SMALLEST and not _is_on_disk(tensor)


def _on_disk(values: Tensor) -> Tensor:
    with tempfile.NamedTemporaryFile() as file:
        try:
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, values.nbytes)
        except OSError as error:
            raise UserError(
                f"Under trainer.fsdp, each rank builds the model in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a larger disk of this node."
            ) from error
        stored = torch.from_file(file.name, shared=True, size=values.numel(), dtype=values.dtype)
    return stored.view(values.shape).copy_(values)


def _is_on_disk(value: Any) -> bool:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided
    return is_dense and value.untyped_storage().filename is not None


class _Releasing(TorchFunctionMode):
    """The system keeps the pages in its cache for as long as it has room, and they count for no process."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.clone and _is_on_disk(args[0]) and _may_move(result) and not result.requires_grad:
            result = _on_disk(result)  # as `deepcopy` makes the layers of nn.TransformerEncoder
        for each in filter(_is_on_disk, (result, *args, *(kwargs or {}).values())):
            storage = each.untyped_storage()
            address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
        return result
