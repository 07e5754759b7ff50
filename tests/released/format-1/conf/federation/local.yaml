# The same clients and epochs with no exchange: the baseline that federation has to beat.
defaults:
  - fedavg
  - _self_

exchange: false
