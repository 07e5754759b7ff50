# @package _global_
# A row of IRRA's ablation: SDM with masked language modelling.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 72.81, 63.27 and 59.25.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 1, itc: 0, cmpm: 0, id: 0, mlm: 1}
  align_masked_text: true
