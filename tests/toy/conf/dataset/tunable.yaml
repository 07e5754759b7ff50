# @package _global_
dataset:
  _target_: toy.tunable.read
model:
  _target_: toy.tunable.Linear
optimizer:
  lr: 0.05
loader:
  batch_size: 6
trainer:
  max_epochs: 3
