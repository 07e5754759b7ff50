# @package _global_
dataset:
  _target_: toy.third_party.images
  size: 40
model:
  _target_: toy.third_party.ResNet
callbacks:
  ema: {_target_: pytorch_lightning.callbacks.EMAWeightAveraging, decay: 0.9}
loader:
  batch_size: 16
trainer:
  max_epochs: 3
