"""Losses that align images with texts. Each takes the global batch: [N, width] twice, and [N] people."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-8


def itc(image: Tensor, text: Tensor, temperature: float) -> Tensor:
    """CLIP's contrastive loss: only a pair's own partner is a match."""
    logits = _cosine(image, text) / temperature
    partner = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, partner) + F.cross_entropy(logits.T, partner)) / 2


def sdm(image: Tensor, text: Tensor, identity: Tensor, temperature: float) -> Tensor:
    """Similarity distribution matching (IRRA): spread the probability evenly over the same person's rows."""
    logits = _cosine(image, text) / temperature
    same = _same(identity).to(logits.dtype)
    target = same / same.sum(dim=1, keepdim=True)
    return _divergence(logits, target) + _divergence(logits.T, target)


def cmpm(image: Tensor, text: Tensor, identity: Tensor) -> Tensor:
    """Cross-modal projection matching. As in IRRA, a row of the target has length 1 rather than sum 1."""
    target = F.normalize(_same(identity).to(image.dtype))
    return _divergence(image @ F.normalize(text).T, target) + _divergence(text @ F.normalize(image).T, target)


def tal(
    image: Tensor, text: Tensor, identity: Tensor, temperature: float = 0.015, margin: float = 0.1
) -> Tensor:
    """Triplet alignment loss (RDE), summed over the batch and both directions."""
    cosine, same = _cosine(image, text), _same(identity)
    scores = torch.stack([cosine, cosine.T])
    logits = scores / temperature
    never = torch.finfo(logits.dtype).min  # -inf would give NaN gradients to a batch of one person
    positive = (logits.detach().masked_fill(~same, never).softmax(dim=-1) * scores).sum(dim=-1)
    negative = temperature * logits.masked_fill(same, never).logsumexp(dim=-1)
    return F.relu(margin - positive + negative).sum()


def _cosine(image: Tensor, text: Tensor) -> Tensor:
    return F.normalize(image) @ F.normalize(text).T


def _same(identity: Tensor) -> Tensor:
    return identity[:, None] == identity[None, :]


def _divergence(logits: Tensor, target: Tensor) -> Tensor:
    """KL(prediction || target): the reverse of what cross-entropy minimises."""
    log_p = logits.log_softmax(dim=1)
    return (log_p.exp() * (log_p - torch.log(target + EPSILON))).sum(dim=1).mean()
