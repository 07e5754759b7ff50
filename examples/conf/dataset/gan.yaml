# @package _global_
dataset:
  _target_: gan.read
  size: 8000
model:
  _target_: gan.GAN
  width: 64

virtual_devices: 2 # it may then go on with up to two devices
optimizers: # each is for the layer of its name, and takes its other keys from `optimizer`
  generator: {lr: 1e-3}
  critic: {lr: 4e-3}
optimizer:
  betas: [0.5, 0.9]
loader:
  batch_size: 128
  num_workers: 0
trainer:
  max_epochs: 20
best:
  split: null # no validation: the last weights are tested
