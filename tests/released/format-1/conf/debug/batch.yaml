# @package _global_
# One batch each of training, validation and test, loaded in this process.
defaults:
  - override /logger: none
  - override /resume: never

run:
  name: debug-batch
loader:
  num_workers: 0
trainer:
  max_epochs: 1
  limit_train_batches: 1
  limit_val_batches: 1
  limit_test_batches: 1
