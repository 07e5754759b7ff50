# @package _global_
defaults:
  - override /model: project

dataset:
  _target_: project.data.read
  size: 3000
  classes: 3
  fold: 0 # the part that validates; sweep=folds takes each in turn
  folds: 5
