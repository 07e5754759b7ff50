# @package _global_
# IRRA on CUHK-PEDES with the published settings.
defaults:
  - override /dataset: cuhkpedes
  - override /model: irra
