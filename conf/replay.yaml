# The data, the sampler and all that training needs are those of the checkpoint's run.
defaults:
  - eval
  - _self_

run: # in this process, for as long as a debugger holds it
  stall_timeout: null
  max_restarts: 0

step: ??? # as in metrics.csv, counted from 0
train: false # train that step again, from the nearest checkpoint, and report each layer
from_step: null # with train=true: start no later than this; 0 checks the whole run
output: null # a folder; default: <paths.outputs>/replay-<run>-<step>
