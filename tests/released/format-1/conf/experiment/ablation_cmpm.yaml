# @package _global_
# A row of IRRA's ablation: CMPM alone.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 0, cmpm: 1, id: 0, mlm: 0}
  align_masked_text: false
