# The model is the checkpoint's. For a run's folder, that is its best one.
defaults:
  - eval
  - _self_

output: null # a folder, by default <paths.outputs>/export-<hash of the weights>; or FILE.ckpt for the whole checkpoint
averaged: true # false: the training weights, even if the run has kept an average (EMA or SWA)
with_base: false # true: with a peft adapter, also the frozen weights that the constructor loads
