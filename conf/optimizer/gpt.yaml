# nanoGPT's AdamW.
defaults:
  - adamw

betas: [0.9, 0.99]
