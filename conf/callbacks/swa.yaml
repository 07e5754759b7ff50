# @package _global_
# Stochastic weight averaging over the last fifth of the epochs. With BatchNorm, one more renews its statistics.
callbacks:
  swa:
    _target_: pytorch_lightning.callbacks.StochasticWeightAveraging
    swa_lrs: ${optimizer.lr}
    swa_epoch_start: 0.8
    annealing_epochs: 1
best:
  split: null # validation never sees the average, so it could not choose it
