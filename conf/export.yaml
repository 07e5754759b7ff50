# The model is the checkpoint's. For a run's folder, that is its best one.
defaults:
  - eval
  - _self_

output: null # a folder; default: <paths.outputs>/export-<hash of the weights>
averaged: true # false: the training weights, even if the run has kept an average (EMA or SWA)
