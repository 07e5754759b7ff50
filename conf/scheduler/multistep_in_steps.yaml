# The multistep schedule over the run's steps, as trainer.max_steps bounds them.
defaults:
  - multistep

unit: step
interval: step
milestones: [0.5, 0.8] # steps, or below 1 shares of the run
