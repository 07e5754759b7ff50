# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

dataset:
  _target_: timm_classifier.read
  root: ??? # with a folder of images for each class
  size: 224
  fold: 0 # the fifth of the images that validates
  folds: 5
model:
  _target_: timm_classifier.Classifier
  name: resnet18.a1_in1k
  pretrained: true

# timm's mixup needs an even number of rows on every device: here 64 / 4, and no short last batch.
virtual_devices: 4
loader:
  batch_size: 64
sampler:
  drop_last: true
callbacks:
  ema:
    _target_: pytorch_lightning.callbacks.EMAWeightAveraging
    decay: 0.99
optimizer:
  lr: 5e-4
trainer:
  max_epochs: 10
best:
  metric: accuracy
