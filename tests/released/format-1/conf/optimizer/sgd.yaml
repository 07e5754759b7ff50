# SGD with momentum. Not fused: that kernel reads unset memory if the loss scaler skips the first step.
_target_: torch.optim.SGD
momentum: 0.9
