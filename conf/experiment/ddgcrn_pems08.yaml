# @package _global_
# DDGCRN on PEMS08 with the published settings.
# MAE and RMSE as published in third-party logs: 14.32 and 23.71.
defaults:
  - override /dataset: pems08
  - override /model: ddgcrn
  - override /scheduler: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 5
