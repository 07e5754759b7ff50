# @package _global_
# Time each part of a short run.
defaults:
  - override /logger: none
  - override /resume: never

run:
  name: debug-profiler
trainer:
  max_epochs: 1
  limit_train_batches: 50
  profiler: simple
