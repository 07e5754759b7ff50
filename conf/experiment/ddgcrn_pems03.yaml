# @package _global_
# DDGCRN on PEMS03 with the published settings.
defaults:
  - override /dataset: pems03
  - override /model: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 12
  weekdays: false # no table of them
trainer:
  max_epochs: 50
