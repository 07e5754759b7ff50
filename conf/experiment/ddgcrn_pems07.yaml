# @package _global_
# DDGCRN on PEMS07 with the published settings.
defaults:
  - override /dataset: pems07
  - override /model: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 12
optimizer:
  lr: 7.5e-4
loader:
  batch_size: 16
trainer:
  max_epochs: 200
best:
  patience: 10
