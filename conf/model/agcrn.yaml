# @package _global_
# AGCRN: a GRU over a learned graph, with weights of its own for each sensor.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.agcrn.AGCRN
  embedding: 10
  units: 64
  layers: 2

optimizer:
  lr: 3.0e-3
  weight_decay: 0
loader:
  batch_size: 64
trainer:
  max_epochs: 100
best:
  metric: mae
  patience: 15
