# @package _global_
# STID on PEMS08 with the published settings.
# MAE and RMSE as published in its paper: 14.20 and 23.49.
defaults:
  - override /dataset: pems08
  - override /model: stid

loader:
  batch_size: 64
