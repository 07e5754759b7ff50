# nanoGPT's: a warm-up of 100 steps, then half a cosine down to a tenth of the rate.
defaults:
  - cosine_in_steps

warmup: 100
warmup_factor: 0.01
final_factor: 0.1
