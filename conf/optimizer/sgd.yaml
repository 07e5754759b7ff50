# SGD with momentum.
_target_: torch.optim.SGD
momentum: 0.9
fused: auto
