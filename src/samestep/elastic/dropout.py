"""Dropout that gives each row the same mask on any number of devices, and the layers that cannot."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from samestep.elastic.rows import rand_like, rows_of


class RowDropout(nn.Dropout):
    @torch.compiler.disable
    def _mask(self, values: Tensor) -> Tensor:
        if not values.is_cpu:
            return rand_like(torch.empty_like(values, dtype=torch.float32)) >= self.p
        # 16 random bits per element, several times faster than torch's CPU generator. The seed comes from that
        # generator, which is seeded at each step and which activation checkpointing knows how to rewind.
        rows = rows_of(values)
        width = values.numel() // len(rows)
        words = math.ceil(width / 4)
        bits = np.random.PCG64(int(torch.randint(2**62, ()))).advance(rows.start * words)
        drawn = bits.random_raw((len(rows), words)).view(np.uint16)[:, :width]
        return torch.from_numpy((drawn >= round(self.p * 2**16)).view(np.uint8)).reshape(values.shape)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(values)
        return values * self._mask(values).to(values.dtype).mul_(1 / (1 - self.p))


def use_row_dropout(model: nn.Module) -> None:
    """Turn each `nn.Dropout` into a `RowDropout`, in place."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = RowDropout


def device_dependent(model: nn.Module) -> dict[str, str]:
    """The layers whose output depends on how a batch is split, each with the way out."""
    other_dropouts = nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout | nn.FeatureAlphaDropout
    found = {}
    for name, module in model.named_modules():
        inner_dropout = isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            found[name] = "BatchNorm sees only its device's rows: use GroupNorm or LayerNorm"
        elif inner_dropout or (isinstance(module, other_dropouts) and module.p):
            found[name] = f"{type(module).__name__} draws its dropout per device: use nn.Dropout"
    return found
