# @package _global_
defaults:
  - override /model: toy

dataset:
  sources:
    a: {_target_: toy.read, size: 7, seed: 1, batch_size: 4, weight: 1}
    b:
      - {_target_: toy.read, size: 17, seed: 2, batch_size: 5, weight: 2}
      - _target_: toy.read
        size: 20
        seed: 3
        val: 0
        batch_size: 6
        sampler: {_target_: samestep.data.samplers.IdentitySampler, num_instances: 2}
