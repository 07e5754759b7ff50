"""The DDP strategy's options, and DDP's buckets."""

from typing import Any

import torch
from pytorch_lightning import Trainer


def ddp_options(trainer: Trainer) -> dict[str, Any]:
    """The arguments with which the strategy will build DDP. They may still be changed."""
    return getattr(trainer.strategy, "_ddp_kwargs", {})


def start_method(trainer: Trainer) -> str:
    return getattr(trainer.strategy, "_start_method", "")


def rebuild_ddp(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    strategy.model.reducer._remove_autograd_hooks()
    strategy.model = trainer.lightning_module
    wait_for_device(trainer)
    strategy.configure_ddp()
    wait_for_device(trainer)


def wait_for_device(trainer: Trainer) -> None:
    """Lightning builds DDP on a side stream, whose broadcast of the weights is in no order with any other work."""
    device = trainer.strategy.root_device
    torch.get_device_module(device).synchronize(device)


def settle_buckets(ddp: Any) -> None:
    """DDP regroups its buckets after a process's first step. From three ranks on, that changes the order of the
    sums, and so the rounding of the first step after a resume. This has it regroup them now, and once for all.
    """
    if ddp.find_unused_parameters or ddp.static_graph or ddp.process_group.size() < 3:
        return
    parameters = [each for each in ddp._module_parameters if each.requires_grad]
    if any(getattr(layer, "sparse", False) is True for layer in ddp.modules()) or ddp._comm_hooks:
        ddp.reducer._push_all_rebuilt_params()
    else:  # a backward pass, so that the last layers come first, and are sent while the others are worked on
        pending = [each.grad if each.grad is None else each.grad.clone() for each in parameters]
        views = [each.view_as(each) for each in parameters]
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        torch.autograd.backward(views, [each.new_zeros(()).expand_as(each) for each in views])
        for parameter, gradient in zip(parameters, pending, strict=True):
            parameter.grad = gradient
    ddp.reducer._rebuild_buckets()
