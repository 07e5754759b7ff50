# @package _global_
# STID on PEMS07 with the published settings.
defaults:
  - override /dataset: pems07
  - override /model: stid

loader:
  batch_size: 64
