# @package _global_
# Speeds on a small simulated road network. It needs no download.
defaults:
  - override /model: stid

dataset:
  _target_: samestep.tasks.traffic.datasets.roads
  sensors: 24
  days: 14
  seed: 0
  split: [0.7, 0.1, 0.2]
  input_steps: 12
  output_steps: 12
  mask_zeros: true  # a label of 0 is an outage, and counts in no loss or metric
  only: null  # a list of the sensors to keep

trainer:
  max_epochs: 10
