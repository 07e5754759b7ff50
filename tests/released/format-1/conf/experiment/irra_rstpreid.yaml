# @package _global_
# IRRA on RSTPReid with the published settings.
defaults:
  - override /dataset: rstpreid
  - override /model: irra
