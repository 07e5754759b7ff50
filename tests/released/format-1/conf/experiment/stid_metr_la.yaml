# @package _global_
# STID on METR-LA with the published settings.
defaults:
  - override /dataset: metr_la
  - override /model: stid

loader:
  batch_size: 64
