# @package _global_
# Graph WaveNet on HZMetro, with the learned graph alone.
defaults:
  - override /dataset: hzmetro
  - override /model: gwnet
  - override /scheduler: cosine_by_step

optimizer:
  lr: 3.0e-3
loader:
  batch_size: 16
trainer:
  max_epochs: 40
