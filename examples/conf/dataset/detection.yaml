# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

dataset:
  _target_: detection.read
  root: ??? # with the images
  annotations: annotations.json # in COCO's format, within that folder
  fold: 0 # the fifth of the images that validates
  folds: 5
model:
  _target_: detection.Detector
  name: fasterrcnn_mobilenet_v3_large_320_fpn # or another Faster R-CNN of torchvision's
  pretrained: true
  size: 320 # of an image's shorter side

virtual_devices: 2 # it may then go on with up to two devices
optimizer:
  lr: 2e-4
loader:
  batch_size: 16
trainer:
  max_epochs: 10
best:
  metric: map
  mode: max
