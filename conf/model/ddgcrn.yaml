# @package _global_
# DDGCRN: two graph GRUs, with a graph for each sample and step.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.ddgcrn.DDGCRN
  embedding: 10
  units: 64
  dropout: 0.1

optimizer:
  lr: 3.0e-3
  weight_decay: 0
loader:
  batch_size: 64
trainer:
  max_epochs: 300
best:
  metric: mae
  patience: 15
