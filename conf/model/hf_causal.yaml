# @package _global_
# Fine-tunes any causal model of Hugging Face's. It needs the extra `hf`.
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_in_steps

model:
  _target_: samestep.tasks.language.hf.HuggingFaceCausal
  name: distilbert/distilgpt2 # on the hub, or a folder
  pretrained: true

optimizer:
  lr: 5.0e-5
loader:
  batch_size: 8
trainer:
  max_epochs: null
  max_steps: 1000
  val_check_interval: 250
  check_val_every_n_epoch: null
  gradient_clip_val: 1
