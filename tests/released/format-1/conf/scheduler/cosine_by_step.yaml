# The cosine schedule for short runs: it moves at every step, and warms up for one epoch.
defaults:
  - cosine

interval: step
warmup: 1
