# @package _global_
# STID on PEMS03 with the published settings.
defaults:
  - override /dataset: pems03
  - override /model: stid

loader:
  batch_size: 64
