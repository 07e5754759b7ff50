"""A GAN with two optimisers, which learns to draw points on a ring: samestep-train dataset=gan

Its config names two virtual devices, so a run has the same bits whether it starts on one device or on two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import samestep


def read(size: int) -> samestep.Data:
    angles = 2 * torch.pi * torch.rand(size, generator=torch.Generator().manual_seed(0))
    train, test = samestep.fold(TensorDataset(torch.stack([angles.cos(), angles.sin()], dim=1)), 0)
    return samestep.Data(train, test=test)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


class GAN(samestep.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(8, width, 2), mlp(2, width, 1)

    def draw(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, 8, device=self.device))

    def training_step(self, batch: Any, batch_idx: int) -> None:
        (real,) = batch
        of_generator, of_critic = self.optimizers()  # in the order of `optimizers` in the config
        fake = self.draw(len(real))

        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        of_critic.zero_grad()
        self.manual_backward(critic_loss)
        of_critic.step()

        generator_loss = F.softplus(-self.critic(fake)).mean()
        of_generator.zero_grad()
        self.manual_backward(generator_loss)
        of_generator.step()
        self.log_dict({"train/critic": critic_loss, "train/generator": generator_loss})

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        return {"points": self.draw(len(batch[0]))}

    def score(self, outputs: dict[str, Tensor], dataset: Any) -> dict[str, float]:
        return {"off_the_ring": (outputs["points"].norm(dim=1) - 1).abs().mean().item()}

    def pictures(self, outputs: dict[str, Tensor], dataset: Any) -> dict[str, Figure]:
        figure = Figure(figsize=(4, 4))
        figure.add_subplot(aspect="equal").scatter(*outputs["points"].T, s=4)
        return {"Drawn points": figure}
