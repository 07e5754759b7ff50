# @package _global_
# STID on PEMS08 with the published settings.
defaults:
  - override /dataset: pems08
  - override /model: stid

loader:
  batch_size: 64
