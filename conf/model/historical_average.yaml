# @package _global_
# Traffic baseline: each sensor's training mean at that time of day.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.baselines.HistoricalAverage

loader:
  batch_size: 64
best:
  metric: mae
