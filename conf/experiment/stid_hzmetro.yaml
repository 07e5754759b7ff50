# @package _global_
# STID on HZMetro. Each weekday occurs only two or three times in training, so all workdays share an identity.
defaults:
  - override /dataset: hzmetro
  - override /model: stid
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

model:
  width: 48
  dropout: 0.05
  weekdays: false
optimizer:
  lr: 2.0e-3
  weight_decay: 0.01
scheduler:
  warmup: 10
loader:
  batch_size: 16
trainer:
  max_epochs: 80
