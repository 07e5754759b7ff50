# @package _global_
# DDGCRN on PEMS08 with the published settings.
defaults:
  - override /dataset: pems08
  - override /model: ddgcrn
  - override /scheduler: ddgcrn

dataset:
  mask_zeros: false # as published: zeros count in the loss, MAE and RMSE
model:
  embedding: 5
