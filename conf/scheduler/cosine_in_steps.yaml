# The cosine schedule over the run's steps, as trainer.max_steps bounds them.
defaults:
  - cosine

unit: step
interval: step
warmup: 0 # in steps
