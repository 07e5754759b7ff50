# @package _global_
# A row of IRRA's ablation: the baseline with the identity loss.
# Published R@1 on CUHK-PEDES, ICFG-PEDES and RSTPReid: 65.33, 53.38 and 54.15.
# The paper does not say whether ITC stays on.
defaults:
  - override /dataset: cuhkpedes

model:
  losses: {sdm: 0, itc: 1, cmpm: 0, id: 1, mlm: 0}
  align_masked_text: false
