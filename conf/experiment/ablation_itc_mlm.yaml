# @package _global_
# A row of IRRA's ablation: the baseline with masked language modelling.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 71.23, 60.96 and 57.90.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 1, cmpm: 0, id: 0, mlm: 1}
  align_masked_text: true
