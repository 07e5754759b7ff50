# @package _global_
# Graph WaveNet: gated convolutions in time, and hops over a learned graph and any road graph.
defaults:
  - override /optimizer: adam
  - override /scheduler: none

model:
  _target_: samestep.tasks.traffic.gwnet.GraphWaveNet
  width: 32
  layers: 8
  embedding: 10
  dropout: 0.3
  graph: null # a CSV file of link weights, with a line and a column for each sensor

optimizer:
  lr: 1.0e-3
  weight_decay: 1.0e-4
loader:
  batch_size: 64
trainer:
  max_epochs: 100
  gradient_clip_val: 5
best:
  metric: mae
