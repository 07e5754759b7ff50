# @package _global_
# IRRA's published recipe: CLIP ViT-B/16 with the SDM, identity and masked-language losses.
defaults:
  - override /optimizer: irra
  - override /scheduler: irra

model:
  _target_: samestep.tasks.retrieval.model.Retriever
  pretrained: openai # a name on the hub, a file, or null for random weights
  image_size: [384, 128]
  losses: {sdm: 1, itc: 0, cmpm: 0, tal: 0, id: 1, mlm: 1} # weights; 0 is off
  align_masked_text: true # all losses see the masked caption, as in the runs behind IRRA's paper
  temperature: 0.02
  dropout: 0.0 # on the image and sentence features
  head_lr_factor: 5
  bias_lr_factor: 2

optimizer:
  lr: 1.0e-5
  weight_decay: 4.0e-5
loader:
  batch_size: 64
trainer:
  max_epochs: 60
  precision: mixed
best:
  metric: r1
