# @package _global_
# Cross-validation, with the mean and deviation over the folds. The reader takes `fold` and `folds`.
dataset:
  fold: 0
  folds: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.fold: range(${dataset.folds})
