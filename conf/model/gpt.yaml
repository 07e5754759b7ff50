# @package _global_
# A small GPT, trained for a number of steps.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_in_steps

model:
  _target_: samestep.tasks.language.gpt.GPT
  layers: 4
  heads: 4
  width: 128
  dropout: 0.0

optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
scheduler:
  warmup: 100
  warmup_factor: 0.01
  final_factor: 0.1
loader:
  batch_size: 12
trainer:
  max_epochs: null
  max_steps: 1000
  val_check_interval: 250
  check_val_every_n_epoch: null
  gradient_clip_val: 1
