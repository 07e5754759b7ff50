# Adam with decoupled weight decay.
defaults:
  - adam

_target_: torch.optim.AdamW
