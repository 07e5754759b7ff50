"""Lets an optimiser that is not element-wise, such as Muon, Lamb or Adafactor, compute what it does on one device.

Left to itself, torch would take a norm or a matrix product of each rank's rows, and add those up. That rounds by the
number of ranks. So within such a step, an operation that mixes a tensor's elements gets the whole tensor.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, optim
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from samestep.fsdp.internals import TorchDispatchMode
from samestep.state.optimizers import with_wrapped
from samestep.system import dtensors

_ELEMENT_WISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam, optim.RAdam)
# Operations that torch does not tag as such.
_ALSO_ELEMENT_WISE = {
    "copy",
    "clone",
    "to_copy",
    "fill",
    "zero",
    "zeros_like",
    "ones_like",
    "full_like",
    "empty_like",
}


def step_on_whole_tensors(optimizer: optim.Optimizer, mesh: DeviceMesh, cleanup: ExitStack) -> None:
    """Until `cleanup` closes. torch's usual optimisers are left alone."""
    if all(type(each) in _ELEMENT_WISE for each in with_wrapped([optimizer])):
        return
    mode = cleanup.enter_context(ExitStack())

    def outside_the_mode(closure: Callable[[], object]) -> Callable[[], object]:
        def run() -> object:
            mode.close()
            loss = closure()
            mode.enter_context(_Gathering(mesh))
            return loss

        return run

    def begin(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode.close()
        mode.enter_context(_Gathering(mesh))
        closure = kwargs.get("closure")  # by which name Lightning passes it
        return args, kwargs | ({"closure": outside_the_mode(closure)} if closure else {})

    cleanup.enter_context(optimizer.register_step_pre_hook(begin))
    cleanup.enter_context(optimizer.register_step_post_hook(lambda *_: mode.close()))


class _Gathering(TorchDispatchMode):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor not in types or func.is_view or (_is_element_wise(func) and _go_together(args)):  # type: ignore[operator]
            return func(*args, **kwargs)
        whole, named = apply_to_collection((args, kwargs), DTensor, dtensors.whole)
        result, mesh = func(*whole, **named), self.mesh
        for own, gathered in ((args[0], whole[0]), (kwargs.get("out"), named.get("out"))):
            if result is not None and result is gathered:  # it has worked in place
                if isinstance(own, DTensor):
                    own.to_local().copy_(
                        DTensor.from_local(result, mesh).redistribute(mesh, own.placements).to_local()
                    )
                return own
        return apply_to_collection(
            result, Tensor, lambda each: DTensor.from_local(each, mesh) if each.ndim else each
        )


def _go_together(args: tuple[object, ...]) -> bool:
    """torch mixes no plain tensor with sharded ones, and no whole one with one that has fewer rows than ranks."""
    tensors = [each for each in args if isinstance(each, Tensor) and (each.ndim or each is args[0])]
    return all(
        isinstance(each, DTensor) and each.ndim and len(each) >= each.device_mesh.size() for each in tensors
    )


def _is_element_wise(operation: Any) -> bool:
    name = operation.overloadpacket.__name__.strip("_")
    if name.startswith("foreach_"):
        return name not in ("foreach_norm", "foreach_max", "foreach_powsum")
    return torch.Tag.pointwise in operation.tags or name in _ALSO_ELEMENT_WISE or name.startswith("fused_")
