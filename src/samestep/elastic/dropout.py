"""Dropout that gives each row the same mask on any number of devices, however its batch is padded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from samestep.elastic.rows import noise_bits


class RowDropout(nn.Dropout):
    name: str  # within the model
    in_script: bool

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1) or not self._applies_to(input):
            return super().forward(input)
        keep, scale = self._mask(input), 1 / (1 - self.p)
        if self.inplace and self.in_script:
            return input.mul_(keep).mul_(scale)
        if input.is_cpu and input.itemsize >= 4:  # the faster way there
            return input * keep.view(torch.uint8).to(input.dtype).mul_(scale)
        return (input * keep).mul_(scale)  # a mask of 16 bits would round the scale

    def _applies_to(self, values: Tensor) -> bool:
        if values.layout != torch.strided or values.is_nested:
            return False
        if torch.compiler.is_compiling():
            return not self.in_script
        return torch.func.debug_unwrap(values) is values  # and not within `vmap` or its like

    @torch.compiler.disable
    def _mask(self, values: Tensor) -> Tensor:
        return noise_bits(values, self.name) >= min(round(self.p * 2**32), 2**32 - 1) - 2**31


@contextmanager
def row_dropout(model: nn.Module, in_script: bool = False) -> Iterator[None]:
    """Within this block, each `nn.Dropout` of the model is a `RowDropout`.

    Its masks interrupt a compiled graph. A script may have forbidden that, so there torch's dropout stays in those.
    """
    layers = {name: module for name, module in model.named_modules() if type(module) is nn.Dropout}
    for name, layer in layers.items():
        layer.__class__ = RowDropout
        vars(layer).update(name=name, in_script=in_script)
    try:
        yield
    finally:
        for layer in layers.values():
            layer.__class__ = nn.Dropout
            del layer.name, layer.in_script
