# Lowers the rate when the validation metric has stopped improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
mode: ${best.mode}
factor: 0.5
patience: 2
