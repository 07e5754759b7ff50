# Multiplies the rate by gamma at each milestone.
_target_: samestep.schedules.multistep
interval: epoch
milestones: [0.5, 0.8] # epochs, or below 1 shares of the run
gamma: 0.1
