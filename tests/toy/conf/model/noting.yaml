# @package _global_
model:
  _target_: toy.streams.Noting
optimizer:
  lr: 0.05
loader:
  batch_size: 6
trainer:
  max_epochs: 2
