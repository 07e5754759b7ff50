# Validate, choose and test an exponential moving average of the weights.
ema:
  _target_: pytorch_lightning.callbacks.EMAWeightAveraging
  decay: 0.999 # the average covers about 1 / (1 - decay) steps, so lower it for a short run
