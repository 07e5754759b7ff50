# A linear warm-up, then half a cosine down to 0.
_target_: samestep.schedules.cosine
interval: epoch # or step
warmup: 0 # in epochs
warmup_factor: 0.1
