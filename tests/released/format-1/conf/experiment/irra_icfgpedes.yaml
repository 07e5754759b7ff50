# @package _global_
# IRRA on ICFG-PEDES with the published settings.
defaults:
  - override /dataset: icfgpedes
  - override /model: irra
