# @package _global_
# Traffic baseline: each sensor keeps its last reading.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.baselines.LastValue
  period: 1  # 12 copies the last 12 readings instead

loader:
  batch_size: 64
best:
  metric: mae
