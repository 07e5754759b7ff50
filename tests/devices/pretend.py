"""A stand-in for a GPU. Its tensors hold real numbers, but refuse to mix with the CPU's, and it counts each wait.

Importing this registers a torch backend for good, so do that in a process of its own.
"""

from functools import partial

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from samestep.config.build import trainer as building
from samestep.trainer.script import trainer_class

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")

waits = []  # the operations for which a GPU would have had to finish its queue

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # indices may lie on the CPU
_ANSWER_THE_HOST = (aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.allclose)
_SIZE_DEPENDS_ON_VALUES = (
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
    aten.bincount,
)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout
        )
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"Remote({self.numbers})"

    def __reduce_ex__(self, protocol):
        return self.numbers.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = Remote(self.numbers.detach().clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def as_subclass(self, kind):
        """For a class that only stands in for this tensor, and passes every operation on to it."""
        return self.numbers.detach().as_subclass(kind)

    def data_ptr(self):
        return self.numbers.data_ptr()

    def tolist(self):
        waits.append("tolist")
        return self.numbers.tolist()


def _on_the_cpu(value):
    return value.numbers if isinstance(value, Remote) else CPU if isinstance(value, torch.device) else value


def _compute(operation, *args, **kwargs):
    kind, leaves = operation.overloadpacket, pytree.tree_leaves((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    if kind not in (*_INDEXING, aten.copy_) and any(
        each.ndim and not isinstance(each, Remote) for each in tensors
    ):
        raise RuntimeError(f"Expected all tensors of {operation} on one device, but found pretend:0 and cpu.")
    goes_home = CPU in [each for each in leaves if isinstance(each, torch.device)]
    is_copied_home = (goes_home and kind is aten._to_copy) or (kind is aten.copy_ and args[0].is_cpu)
    indices = [each for each in args[1] if each is not None] if kind in _INDEXING else []
    is_filled = (
        kind is not aten.index and indices and args[2].is_cpu and args[2].numel() == 1
    )  # as by masked_fill
    by_mask = any(each.dtype == torch.bool for each in indices) and not is_filled
    counts_repeats = operation is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    is_copied_out = kind is aten.copy_ and args[1].is_cpu and args[1].ndim
    is_blocking = not (kwargs.get("non_blocking") or (kind is aten.copy_ and args[2:] == (True,)))
    if (
        by_mask
        or counts_repeats
        or any(each.is_cpu and each.ndim for each in indices)
        or kind in _ANSWER_THE_HOST + _SIZE_DEPENDS_ON_VALUES
        or ((is_copied_home or is_copied_out) and is_blocking)
    ):
        waits.append(str(kind))
    own_args, own_kwargs = pytree.tree_map(_on_the_cpu, (args, kwargs))
    own_kwargs.pop("pin_memory", None)
    result = operation(*own_args, **own_kwargs)
    if kind is aten.copy_:
        return args[0]
    if goes_home:
        return result
    result = pytree.tree_map_only(torch.Tensor, Remote, result)
    is_on_a_tensor = args and isinstance(args[0], Remote)
    return return_and_correct_aliasing(operation, args, kwargs, result) if is_on_a_tensor else result


def _copy_from(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        waits.append("a copy")
    _on_the_cpu(target).copy_(_on_the_cpu(source))
    return target


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_compute, "PrivateUse1")
_FACTORIES = [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start_step,
]
for _each in [*_FACTORIES, aten.rand.default, aten.randn.default]:
    _kernels.impl(_each, partial(_compute, _each), "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
_kernels.impl("convolution_overrideable", partial(_compute, aten.convolution.default), "PrivateUse1")


class _Event:
    """What was recorded is always done."""

    def record(self):
        pass

    def query(self):
        return True


torch.pretend.Event = _Event
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def _trainer(lightnings, **options):
    own = {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(DEVICE), "inference_mode": False}
    return lightnings(**options | own)


building.trainer_class = lambda package: partial(_trainer, trainer_class(package))
torch.__future__.set_overwrite_module_params_on_conversion(True)
