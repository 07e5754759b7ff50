# @package _global_
# 1, 2 and 4 devices give one result with sampler replacement, and one without.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.devices: 1,2,4
      trainer.use_distributed_sampler: true,false
