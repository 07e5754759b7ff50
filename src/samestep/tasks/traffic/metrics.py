"""Masked MAE, RMSE and MAPE from sums and counts, which add up over batches, devices and clients."""

import math

import torch
from torch import Tensor

from samestep.errors import RunError, UserError


def error_sums(forecast: Tensor, targets: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """From [windows, steps, sensors] to float64 sums over the sensors."""
    targets = targets.double().nan_to_num()
    # A product, not a selection, so that a NaN forecast shows even where its label is masked.
    error = (forecast.double() - targets).abs() * valid
    divisible = valid & (targets != 0)
    return {
        "absolute": error.sum(-1),
        "squared": error.square().sum(-1),
        "relative": torch.where(divisible, error / targets.abs(), 0).sum(-1),
        "count": valid.sum(-1),
        "relative_count": divisible.sum(-1),
    }


def pooled(sums: dict[str, Tensor], steps: slice = slice(None)) -> dict[str, float]:
    """Divides once: a mean of RMSEs over batches or steps would be too low. Empty if no label counts."""
    total = {name: math.fsum(values[:, steps].flatten().tolist()) for name, values in sums.items()}
    if not math.isfinite(total["absolute"]):
        raise RunError("The model forecast NaN or infinity. Lower optimizer.lr, or check the data's scale.")
    metrics = {}
    if total["count"]:
        metrics = {"mae": total["absolute"] / total["count"]}
        metrics["rmse"] = math.sqrt(total["squared"] / total["count"])
    if total["relative_count"]:
        metrics["mape"] = 100 * total["relative"] / total["relative_count"]
    return metrics


def scores(sums: dict[str, Tensor]) -> dict[str, float]:
    """`mae`, `rmse` and `mape` over all steps, and `mae_1` and so on for each step alone."""
    metrics = pooled(sums)
    if not metrics:
        raise UserError(
            "Every label of the validation or test windows is 0 or missing, so there is nothing to score. "
            "Check dataset.split and dataset.mask_zeros."
        )
    for step in range(1, sums["count"].shape[1] + 1):
        metrics |= {f"{name}_{step}": value for name, value in pooled(sums, slice(step - 1, step)).items()}
    return metrics
