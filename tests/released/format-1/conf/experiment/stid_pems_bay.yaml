# @package _global_
# STID on PEMS-BAY with the published settings.
defaults:
  - override /dataset: pems_bay
  - override /model: stid

loader:
  batch_size: 64
