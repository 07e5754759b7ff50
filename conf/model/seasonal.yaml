# @package _global_
# Traffic baseline: each sensor's training mean at that time of day, with workdays apart from weekends and holidays.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.baselines.SeasonalAverage

loader:
  batch_size: 64
best:
  metric: mae
