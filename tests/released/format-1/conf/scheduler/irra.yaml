# IRRA's: five epochs of warm-up from a tenth of the rate, then half a cosine.
defaults:
  - cosine

warmup: 5
