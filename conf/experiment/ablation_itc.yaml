# @package _global_
# A row of IRRA's ablation: the baseline, CLIP's contrastive loss alone.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 68.19, 56.74 and 54.05.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 1, cmpm: 0, id: 0, mlm: 0}
  align_masked_text: false
