# DDGCRN's on PEMS08: the rate falls to 30 % at epoch 60.
_target_: samestep.schedules.multistep
interval: epoch
milestones: [60]
gamma: 0.3
