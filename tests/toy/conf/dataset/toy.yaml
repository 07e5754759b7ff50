# @package _global_
defaults:
  - override /model: toy

dataset:
  _target_: toy.read
  size: 22
  val: 9
  test: 7
  seed: 0
  root: null
