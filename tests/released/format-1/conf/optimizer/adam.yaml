# Adam, whose weight decay is coupled.
_target_: torch.optim.Adam
betas: [0.9, 0.999]
eps: 1e-8
fused: auto # one kernel for the whole update, wherever that is possible
