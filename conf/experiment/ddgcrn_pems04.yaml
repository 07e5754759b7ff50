# @package _global_
# DDGCRN on PEMS04 with the published settings.
# MAE and RMSE as published in third-party logs: 18.51 and 30.72.
defaults:
  - override /dataset: pems04
  - override /model: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 10
