"""The averaged weights that Lightning's callbacks leave in a checkpoint."""

from torch import Tensor

from samestep.resume.state import Checkpoint, TrainingState


def swa_state(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """The average of `StochasticWeightAveraging`, once it has begun."""
    states = [each for each in checkpoint.get("callbacks", {}).values() if isinstance(each, dict)]
    return next((each.get("average_model_state") for each in states if each.get("n_averaged")), None)


def training_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """`WeightAveraging` puts its average in `state_dict`. These are the weights that the optimiser steps."""
    return TrainingState.of(checkpoint).weights or checkpoint["state_dict"]
