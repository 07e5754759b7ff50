# @package _global_
# A row of IRRA's ablation: the baseline with the identity loss.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 1, cmpm: 0, id: 1, mlm: 0}
  align_masked_text: false
