# @package _global_
# A row of IRRA's ablation: SDM with the identity loss.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 70.52, 61.03 and 58.65.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 1, itc: 0, cmpm: 0, id: 1, mlm: 0}
  align_masked_text: false
