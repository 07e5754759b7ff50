# @package _global_
defaults:
  - override /model: noting

dataset:
  sources:
    a: {_target_: toy.streams.read, kind: Uneven, size: 9, val: 5, weight: 1}
    b: {_target_: toy.streams.read, kind: indexed, size: 7, first: 100, val: 0, weight: 1, batch_size: 4}
    c: {_target_: toy.streams.read, kind: Shuffling, size: 17, first: 200, val: 0, weight: 2}
