# @package _global_
# Three seeds, with their mean and deviation.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
