# The data and the sampler are those of the checkpoint's run.
defaults:
  - eval
  - _self_

step: ??? # as in metrics.csv, counted from 0
output: null # a folder; default: <paths.outputs>/replay-<run>-<step>
