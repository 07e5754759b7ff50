# @package _global_
# Stop when the validation metric has stopped improving.
best:
  patience: 5
