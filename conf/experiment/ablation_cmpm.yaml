# @package _global_
# A row of IRRA's ablation: CMPM alone.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 59.31, 53.83 and 55.40.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 0, cmpm: 1, id: 0, mlm: 0}
  align_masked_text: false
