# @package _global_
# Train on the same two batches again and again. The loss should fall far.
defaults:
  - override /logger: none
  - override /resume: never

run:
  name: debug-overfit
best:
  patience: null
trainer:
  max_epochs: 50
  overfit_batches: 2
  check_val_every_n_epoch: 10
  limit_test_batches: 0
