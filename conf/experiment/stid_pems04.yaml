# @package _global_
# STID on PEMS04 with the published settings.
# MAE and RMSE as published in its paper: 18.29 and 29.82.
defaults:
  - override /dataset: pems04
  - override /model: stid

loader:
  batch_size: 64
