# @package _global_
# STID on PEMS04 with the published settings.
defaults:
  - override /dataset: pems04
  - override /model: stid

loader:
  batch_size: 64
