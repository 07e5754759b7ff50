"""A small data set to replace with yours: which spiral does a point lie on? Any `LightningDataModule` works too."""

import torch
from torch.utils.data import TensorDataset

import samestep


def read(size: int, classes: int, fold: int, folds: int) -> samestep.Data:
    """Its arguments are the keys in conf/dataset/project.yaml."""
    generator = torch.Generator().manual_seed(0)
    labels, radii = torch.arange(size) % classes, torch.rand(size, generator=generator)
    angles = 2 * torch.pi * labels / classes + 4 * radii + 0.3 * torch.randn(size, generator=generator)
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    train, val = samestep.fold(TensorDataset(points, labels), fold, folds, labels=labels)
    return samestep.Data(train, val, facts={"num_classes": classes})
