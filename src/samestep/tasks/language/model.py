"""What all language models share: the loss, the metrics, and writing text."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import samestep
from samestep.system.types import Count, Index, NonNegative, checked
from samestep.tasks.language.tokenizers import from_facts, with_start


def token_losses(logits: Tensor, batch: Tensor) -> dict[str, Tensor]:
    targets = batch[:, 1:]
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return {"sum": losses.view_as(targets).sum(dim=1), "count": (targets >= 0).sum(dim=1)}


class LanguageModel(samestep.Task):
    """A subclass's `forward` takes tokens `[rows, time]`, and returns the logits of each next one."""

    def __init__(self, tokenizer: dict[str, Any], context: int) -> None:
        super().__init__()
        self.tokenizer, self.context = from_facts(**tokenizer), context
        self.units_per_sample = {"tokens": context}
        self.stop_tokens = [] if self.tokenizer.end is None else [self.tokenizer.end]

    def evaluate(self, batch: Tensor) -> dict[str, Tensor]:
        """Of each sequence, the sum of its tokens' losses and their number. Padding is negative."""
        return token_losses(self(batch[:, :-1].clamp(min=0)), batch)

    def loss(self, batch: Tensor) -> Tensor:
        tokens_per_row = self.tokens_per_row(batch)
        return self.evaluate(batch)["sum"].mean() / tokens_per_row

    def tokens_per_row(self, batch: Tensor) -> Tensor:
        """The mean over all devices. Count them first, so that no device waits with its activations."""
        precise = torch.float64 if self.dtype == torch.float64 else torch.float32
        mean = samestep.mean((batch[:, 1:] >= 0).sum(dim=1, dtype=precise))
        return torch.where(mean == 0, 1, mean)

    def score(self, outputs: dict[str, Tensor], dataset: Any) -> dict[str, float]:
        loss = outputs["sum"].double().sum() / outputs["count"].sum()
        return {"loss": loss.item(), "perplexity": loss.exp().item()}

    def check(self, data: samestep.Data) -> None:
        if data.facts.get("tokenizer") != self.tokenizer.facts or data.facts["context"] > self.context:
            raise samestep.UserError(
                f"This model needs text with its own dataset.tokenizer, {self.tokenizer.facts['name']}, its own "
                f"dataset.end_token, and a dataset.context of at most {self.context}."
            )

    def parameter_groups(self, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """Only matrices decay."""
        matrices = [each for each in self.parameters() if each.ndim >= 2]
        others = [each for each in self.parameters() if each.ndim < 2]
        return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]

    def write(self, prompt: str, length: int, temperature: float, seed: int) -> str:
        """Up to `length` tokens that continue the prompt. A temperature of 0 always takes the likeliest."""
        tokenizer, generator = self.tokenizer, torch.Generator().manual_seed(seed)
        given = tokenizer.encode(prompt)
        tokens = with_start(tokenizer, given).tolist() or [tokenizer.end or 0]
        added, kept = len(tokens) - len(given), len(tokenizer.start)
        for _ in range(length):
            dropped = max(len(tokens) - self.context, 0)
            inputs = torch.tensor([tokens[:kept] + tokens[kept + dropped :]], device=self.device)
            logits = self(inputs)[0, -1, : tokenizer.size]
            chances = (logits.double().cpu() / max(temperature, 1e-9)).softmax(dim=0)
            if (token := int(torch.multinomial(chances, 1, generator=generator))) in self.stop_tokens:
                break
            tokens.append(token)
        return tokenizer.decode(tokens[added:])

    def texts(self) -> dict[str, str]:
        return {
            f"Sample {seed + 1}": self.write("", length=200, temperature=0.8, seed=seed) for seed in range(2)
        }

    def answer(self, prompt: str, length: int = 200, temperature: float = 0.8, sample: int = 0) -> None:
        """Another `sample` is another draw."""
        length, sample = checked("length", Count, length), checked("sample", Index, sample)
        print(self.write(prompt, length, checked("temperature", NonNegative, temperature), sample))
