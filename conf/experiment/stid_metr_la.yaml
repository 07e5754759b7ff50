# @package _global_
# STID on METR-LA with the published settings.
# MAE and RMSE as published in BasicTS: 3.12 and 6.49.
defaults:
  - override /dataset: metr_la
  - override /model: stid

loader:
  batch_size: 64
