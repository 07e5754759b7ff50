# @package _global_
# The same run on 1, 2 and 4 devices, with and without sampler replacement.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.devices: 1,2,4
      trainer.use_distributed_sampler: true,false
