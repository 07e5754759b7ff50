# @package _global_
# CLIP ViT-B/16 fine-tuned with its own contrastive loss: the baseline of IRRA's paper.
defaults:
  - irra

model:
  losses: {sdm: 0, itc: 1, id: 0, mlm: 0}
  align_masked_text: false
