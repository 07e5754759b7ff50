# FedProx: FedAvg with a pull towards the round's shared weights.
defaults:
  - fedavg
  - _self_

mu: 0.01 # the loss gains mu / 2 x the squared distance, so mu depends on the loss's units
