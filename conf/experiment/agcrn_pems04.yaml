# @package _global_
# AGCRN on PEMS04 with the published settings.
# MAE and RMSE as published in its paper: 19.83 and 32.26.
defaults:
  - override /dataset: pems04
  - override /model: agcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 10
