# @package _global_
# AGCRN on PEMS08 with the published settings.
# MAE and RMSE as published in its paper: 15.95 and 25.22.
defaults:
  - override /dataset: pems08
  - override /model: agcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 2
