"""A small GPT-2 without biases: learned positions, pre-norm blocks, and an output that shares the token table."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samestep import UserError
from samestep.tasks.language.model import LanguageModel


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(x)).chunk(3, dim=-1)
        query, key, value = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))


class GPT(LanguageModel):
    def __init__(
        self,
        tokenizer: dict[str, Any],
        context: int,
        layers: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(tokenizer, context)
        if min(layers, heads, width) < 1 or width % heads:
            raise UserError(
                f"model.width={width} must be a multiple of model.heads={heads}, and model.layers={layers} at least 1."
            )
        self.tokens, self.positions = nn.Embedding(self.tokenizer.size, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:  # the layers that add to the residual stream start smaller
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if "_out" in name else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return F.linear(self.norm(x), self.tokens.weight)
