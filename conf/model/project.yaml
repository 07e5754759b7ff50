# @package _global_
model:
  _target_: project.model.Classifier
  width: 64
  dropout: 0.1

optimizer:
  lr: 3e-3
loader:
  batch_size: 64
trainer:
  max_epochs: 20
best:
  metric: accuracy
