# @package _global_
# IRRA's code at a size that learns the drawn set from scratch in a minute on a CPU.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

model:
  _target_: samestep.tasks.retrieval.model.Retriever
  pretrained: null
  image_size: [64, 24]
  losses: {sdm: 0, itc: 1, cmpm: 0, tal: 0, id: 0, mlm: 0} # weights; 0 is off
  align_masked_text: false
  temperature: 0.1
  dropout: 0.05
  head_lr_factor: 1
  bias_lr_factor: 1
  patch_size: 8
  image_width: 64
  width: 64
  head_width: 16
  layers: 2
  cross_layers: 1
  vocabulary_size: 4096 # token ids are folded into this many rows

optimizer:
  lr: 2.0e-3
  weight_decay: 0.05
loader:
  batch_size: 64
trainer:
  max_epochs: 7
  precision: mixed
best:
  metric: r1
