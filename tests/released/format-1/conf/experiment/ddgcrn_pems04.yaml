# @package _global_
# DDGCRN on PEMS04 with the published settings.
defaults:
  - override /dataset: pems04
  - override /model: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 10
