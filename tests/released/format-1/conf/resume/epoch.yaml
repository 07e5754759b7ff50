# Save at epoch boundaries only. A stop loses the epoch under way.
defaults:
  - auto

policy: epoch
