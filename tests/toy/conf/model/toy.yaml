# @package _global_
model:
  _target_: toy.Net
  width: 8
optimizer:
  lr: 0.05
loader:
  batch_size: 5
trainer:
  max_epochs: 2
