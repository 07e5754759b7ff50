# @package _global_
# STID: an MLP with learned identities of sensor, time of day and weekday.
defaults:
  - override /optimizer: adam
  - override /scheduler: stid

model:
  _target_: samestep.tasks.traffic.stid.STID
  width: 32
  layers: 3
  dropout: 0.15

optimizer:
  lr: 2.0e-3
  weight_decay: 1.0e-4
loader:
  batch_size: 32
trainer:
  max_epochs: 100
  gradient_clip_val: 5
best:
  metric: mae
