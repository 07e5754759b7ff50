# @package _global_
defaults:
  - override /model: noting

dataset:
  _target_: toy.streams.read
  kind: Splitting
  size: 23
  val: 11
  path: null
