# @package _global_
# A row of IRRA's ablation: SDM alone.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 70.42, 60.45 and 57.20.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 1, itc: 0, cmpm: 0, id: 0, mlm: 0}
  align_masked_text: false
