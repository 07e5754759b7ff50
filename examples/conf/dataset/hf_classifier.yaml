# @package _global_
defaults:
  - override /optimizer: adamw
  - override /scheduler: cosine_by_step

dataset:
  _target_: hf_classifier.read
  path: ??? # a CSV
  separator: "," # semicolons and tabs are found too
  text: text # the names of its two columns
  label: label
  name: ${model.name}
  max_length: 128 # tokens
  fold: 0 # the fifth of the rows that validates
  folds: 5
model:
  _target_: hf_classifier.Classifier
  name: distilbert/distilbert-base-uncased # on the hub, or a folder

virtual_devices: 2 # it may then go on with up to two devices
optimizer:
  lr: 5e-5
loader:
  batch_size: 32
trainer:
  max_epochs: 3
best:
  metric: accuracy
