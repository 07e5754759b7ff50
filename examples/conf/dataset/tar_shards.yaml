# @package _global_
defaults:
  - override /scheduler: cosine_in_steps

dataset:
  _target_: tar_shards.read
  path: ??? # a folder, a glob, shard-{000..127}.tar, or a URL
  size: 64
  num_classes: 10
model:
  _target_: tar_shards.Classifier

virtual_devices: 2 # each reads its own part of the shards
loader:
  batch_size: 64
sampler:
  drop_last: true # BatchNorm cannot train on a single row
trainer: # a stream has no length, so the run counts steps
  max_epochs: null
  max_steps: 2000
  val_check_interval: 500
  check_val_every_n_epoch: null
best:
  metric: accuracy
