# @package _global_
# A small GPT, trained for a number of steps.
defaults:
  - override /optimizer: gpt
  - override /scheduler: gpt

model:
  _target_: samestep.tasks.language.gpt.GPT
  layers: 4
  heads: 4
  width: 128
  dropout: 0.0

optimizer:
  lr: 1.0e-3
  weight_decay: 0.1
loader:
  batch_size: 12
trainer:
  max_epochs: null
  max_steps: 1000
  val_check_interval: 250
  check_val_every_n_epoch: null
  gradient_clip_val: 1
