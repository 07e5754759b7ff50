# @package _global_
# PEMS07: vehicles per 5 minutes at 883 sensors in California, over 98 days.
defaults:
  - override /model: stid

dataset:
  _target_: samestep.tasks.traffic.datasets.benchmark
  root: ${paths.data}  # holds the file, or a folder that does
  path: null  # the file itself, if it has another name
  names: [PEMS07.npz]
  shape: [28224, 883]
  source: STSGCN (github.com/Davidham3/STSGCN)
  start: "2017-05-01"
  interval: 5min
  split: [0.6, 0.2, 0.2]
  input_steps: 12
  output_steps: 12
  mask_zeros: true  # a label of 0 is an outage, and counts in no loss or metric
  only: null  # a list of the sensors to keep
