# @package _global_
dataset:
  _target_: toy.third_party.sentences
  size: 33
model:
  _target_: toy.third_party.Bert
loader:
  batch_size: 10
trainer:
  max_epochs: 2
  gradient_clip_val: 0.5
