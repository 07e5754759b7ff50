# STID's: the rate is halved after the first epoch, and at 50 % and 80 % of the run.
_target_: samestep.schedules.multistep
interval: epoch
milestones: [1, 0.5, 0.8] # epochs, or below 1 shares of the run
gamma: 0.5
