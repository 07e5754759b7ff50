# @package _global_
# METR-LA: speeds in mph every 5 minutes at 207 sensors in Los Angeles, March to June 2012.
defaults:
  - override /model: stid

dataset:
  _target_: samestep.tasks.traffic.datasets.benchmark
  root: ${paths.data}  # holds the file, or a folder that does
  path: null  # the file itself, if it has another name
  names: [metr-la.h5, metr_la.h5]
  shape: [34272, 207]
  source: DCRNN (github.com/liyaguang/DCRNN)
  split: [0.7, 0.1, 0.2]
  input_steps: 12
  output_steps: 12
  mask_zeros: true  # a label of 0 is an outage, and counts in no loss or metric
  only: null  # a list of the sensors to keep
